//! What image models have in common: the folder's preprocessing, and their entries.

pub(crate) mod clip;
mod convnext;
pub(crate) mod detr;
mod efficientnet;
pub(crate) mod resnet;
pub(crate) mod timm;
pub(crate) mod vit;

use serde_json::{Value, json};
use zmlc_compiler::{
    ArtifactBuilder, Result,
    nn::{Conv, Linear},
    ops::Convolution,
    prelude::*,
};

use crate::{
    Folder, Json, ModelOptions, encoders,
    files::unused,
    options::{bucket_sizes, not_for},
};

/// No side of a model's input is longer.
const LONGEST: usize = 8192;
/// By Pillow's numbers.
const FILTERS: [&str; 6] = ["nearest", "lanczos", "bilinear", "bicubic", "box", "hamming"];

/// The one that an image processor names.
pub(crate) fn filter(json: &Json) -> Result<&'static str> {
    FILTERS
        .get(json.or::<usize>("resample", 3)?)
        .copied()
        .ok_or_else(|| json.unsupported("resample", "0 to 5"))
}

/// Refuses those that an image model has no use for.
fn check(options: &ModelOptions, model: &str) -> Result<()> {
    options.check_for(&format!("a {model} model"), false)?;
    not_for(&options.shapes.context, "a context", "an image model")?;
    not_for(&options.shapes.lengths, "a length", "an image model")
}

/// A convolution of `x`, which has the axes `h`, `w` and `c`. The filter's shape tells its groups.
fn convolve(conv: &Conv, x: Tensor, options: Convolution<'static>) -> Tensor {
    conv.clone()
        .with(options.axes("c", ["h", "w"]).groups((x.dim("c") / conv.weight.dim(1).max(1)).max(1)))
        .forward(x)
}

/// One with this stride, whose padding keeps the size.
fn padded(conv: &Conv, x: Tensor, stride: usize) -> Tensor {
    convolve(conv, x, Convolution::new().stride(stride).pad(conv.weight.dim(-1) / 2))
}

/// One that takes each patch of its filter's size alone.
fn patchwise(conv: &Conv, x: Tensor) -> Tensor {
    convolve(conv, x, Convolution::new().stride([2, 3].map(|axis| conv.weight.dim(axis))))
}

/// Scales each channel by a gate that two pointwise layers make of all their means.
fn excited(x: Tensor, [reduce, expand]: [&Conv; 2], activation: fn(Tensor) -> Tensor) -> Tensor {
    let linear = |conv: &Conv| {
        Linear::new(conv.weight.reshape([conv.weight.dim(0), conv.weight.dim(1)]), conv.bias)
    };
    x * linear(expand).forward(activation(linear(reduce).forward(x.mean(["h", "w"])))).sigmoid()
}

pub(crate) struct Vision {
    /// The name of its entry if it does not classify.
    embedder: &'static str,
    config: Json,
    /// The channels, height and width of the model's input.
    pub sizes: [usize; 3],
    /// Whether it has a classifier that is wanted.
    pub classifies: bool,
    settings: Value,
}

/// What each of transformers' image processors does unless its file says otherwise.
fn defaults(class: &str) -> Option<Value> {
    let (half, clip) = (
        json!([0.5, 0.5, 0.5]),
        [[0.48145466, 0.4578275, 0.40821073], [0.26862954, 0.26130258, 0.27577711]],
    );
    let (square, (mean, std)) =
        (|side: usize| json!({ "height": side, "width": side }), (&half, &half));
    Some(match class {
        "ViT" => {
            json!({ "size": square(224), "resample": 2, "image_mean": mean, "image_std": std })
        }
        "DeiT" => {
            json!({ "size": square(256), "do_center_crop": true, "image_mean": mean, "image_std": std })
        }
        "Siglip" => json!({ "size": square(224), "image_mean": mean, "image_std": std }),
        "ConvNext" => json!({ "size": 384, "image_mean": mean, "image_std": std }),
        "Bit" | "CLIP" => {
            json!({ "size": 224, "do_center_crop": true, "image_mean": clip[0], "image_std": clip[1] })
        }
        _ => return None,
    })
}

impl Vision {
    /// `usual` is the family's processor, and `absent` stands in for a folder that describes none.
    pub fn read(
        files: &Folder,
        options: &ModelOptions,
        usual: &str,
        absent: Value,
    ) -> Result<Vision> {
        let (config, mut json) = (files.config()?, files.preprocessor("image_processor")?);
        check(options, &config.get::<String>("model_type")?)?;
        let classifies = !options.shapes.embeds
            && config.expect_architecture(&["ForImageClassification", "Model"])? == 0;

        let key = if json.value("image_processor_type").is_some() {
            "image_processor_type"
        } else {
            "feature_extractor_type"
        };
        let class = json.or(key, usual.to_owned())?;
        let class = ["ImageProcessor", "FeatureExtractor"]
            .iter()
            .find_map(|it| class.split_once(it))
            .map_or(&*class, |it| it.0);
        let defaults = defaults(class).ok_or_else(|| {
            json.unsupported(key, "those of ViT, DeiT, Bit, CLIP, Siglip and ConvNext")
        })?;
        for more in [json.fields.is_empty().then_some(absent), Some(defaults)].into_iter().flatten()
        {
            let unset =
                more.as_object().into_iter().flatten().filter(|(key, _)| json.value(key).is_none());
            json.fields
                .extend(Vec::from_iter(unset.map(|(key, value)| (key.clone(), value.clone()))));
        }
        json.expect("do_pad", false)?;

        let (mut resize, mut crop) =
            (size(&json, "size", matches!(class, "ViT" | "DeiT" | "Siglip"))?, None);
        if json.or("do_center_crop", false)? {
            crop = Some(
                json.value("crop_size")
                    .map_or(Ok(vec![224; 2]), |_| size(&json, "crop_size", true))?,
            );
        }
        let share = json.or("crop_pct", 0.875f64)?.max(0.01);
        match resize[..] {
            [side] if class == "ConvNext" && side >= 384 => resize = vec![side; 2],
            [side] if class == "ConvNext" => {
                (resize, crop) =
                    (vec![((side as f64 / share) as usize).max(1)], crop.or(Some(vec![side; 2])))
            }
            _ => {}
        }
        let &[height, width] = &crop.as_ref().unwrap_or(&resize)[..] else {
            return Err(json
                .unsupported("size", "a height and a width, or a shortest edge and then a crop"));
        };
        let channels = config.size("num_channels", Some(3))?;
        let [mean, std] =
            [("image_mean", 0.0), ("image_std", 1.0)].map(|(key, neutral)| -> Result<Vec<f64>> {
                let values =
                    if json.or("do_normalize", true)? { json.list(key)? } else { vec![neutral] };
                Ok(values.into_iter().cycle().take(channels.clamp(3, 64)).collect())
            });

        let preparation = json!({
            "resize": json.or("do_resize", true)?.then_some(&resize),
            "crops": crop.is_some() && (json.or("do_resize", true)? || json.or("do_center_crop", false)?),
            "filter": filter(&json)?,
            "scale": if json.or("do_rescale", true)? { json.or("rescale_factor", 1.0 / 255.0)? } else { 1.0 },
        });
        let kept = if class == "ConvNext" { share } else { height as f64 / resize[0] as f64 };
        let settings = json!({ "side": height, "crop": kept, "mean": mean?, "std": std?, "image": preparation });
        Ok(Vision {
            embedder: "embed",
            config,
            sizes: [channels, height, width],
            classifies,
            settings,
        })
    }

    /// [`add`](Self::add) for a model whose features, in their last axis, go through any `head`.
    fn add_pooled<M: Tree>(
        self,
        builder: &mut ArtifactBuilder,
        model: (&M, &Weights),
        options: &ModelOptions,
        head: Option<Linear>,
        features: impl Fn(&M, Tensor) -> Tensor,
    ) -> Result<()> {
        self.add(builder, model, options, |model, pixels| {
            let x = features(model, pixels).rename(-1, "d");
            head.as_ref().map_or(x, |it| it.forward(x).rename("d", "class"))
        })
    }

    /// Adds `classify` or `embed`, for which `forward` gives a row for each image.
    pub fn add<M: Tree>(
        mut self,
        builder: &mut ArtifactBuilder,
        (model, weights): (&M, &Weights),
        options: &ModelOptions,
        forward: impl Fn(&M, Tensor) -> Tensor,
    ) -> Result<()> {
        let ([channels, height, width], (entry, output)) = (
            self.sizes,
            if self.classifies { ("classify", "logits") } else { (self.embedder, "embeddings") },
        );
        let program = |batch: usize| {
            let program = trace(
                model,
                &forward,
                shape![b = batch, c = channels, h = height, w = width; f32],
            )?;
            program.with_input_names(["pixel_values"])?.with_output_names([output])
        };
        let batches = bucket_sizes("batch sizes", options.shapes.batches.as_deref(), &[1], 4096)?;
        let programs: Vec<Program> = batches.into_iter().map(program).collect::<Result<_>>()?;
        unused::refuse(weights, &programs)?;
        if self.classifies {
            let labels = encoders::labels(
                &self.config,
                programs[0].signature().outputs()[0].shape.dim(-1)?,
            )?;
            ["labels", "scores"]
                .into_iter()
                .for_each(|key| self.settings[key] = labels[key].clone());
        }
        builder
            .buckets(entry, &programs)
            .weights(weights)
            .asset(format!("{entry}.json"), self.settings.to_string());
        Ok(())
    }
}

/// A height and a width, or the length of the shorter side. A lone number is both if it means a `square`.
fn size(json: &Json, key: &str, square: bool) -> Result<Vec<usize>> {
    let sizes = match json.value(key) {
        Some(Value::Object(_)) => {
            let sides = json.object(key)?;
            ["longest_edge", "max_height", "max_width"]
                .iter()
                .try_for_each(|key| sides.forbid(key))?;
            match sides.find("shortest_edge")? {
                Some(side) => vec![side],
                None => vec![sides.get("height")?, sides.get("width")?],
            }
        }
        Some(Value::Array(_)) => json.get(key)?,
        _ => vec![json.get(key)?; 1 + usize::from(square)],
    };
    match (1..=2).contains(&sizes.len()) && sizes.iter().all(|size| (1..=LONGEST).contains(size)) {
        true => Ok(sizes),
        false => Err(json.unsupported(key, &format!("sides from 1 to {LONGEST}"))),
    }
}
