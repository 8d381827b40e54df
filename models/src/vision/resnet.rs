//! ResNet, for image classification and embeddings.

use serde_json::json;
use zmlc_compiler::{
    ArtifactBuilder, Result,
    nn::{BatchNorm, Conv, Linear},
    ops::{Convolution, Window},
    prelude::*,
};

use super::{Vision, convolve, excited};
use crate::{Folder, Json, ModelOptions};

/// What the weights of a ResNet do not say: where it halves the image.
#[derive(Debug, Clone, Default)]
pub(super) struct Config {
    /// Whether the first stage halves it too.
    downsample_in_first_stage: bool,
    /// Whether a bottleneck does so in its first convolution, and not in its second.
    downsample_in_bottleneck: bool,
    /// Whether the last stage spreads its filters instead.
    pub dilates: bool,
}

impl Config {
    pub fn read(json: &Json) -> Result<Config> {
        json.expect("hidden_act", "relu")?;
        Ok(Config {
            downsample_in_first_stage: json.or("downsample_in_first_stage", false)?,
            downsample_in_bottleneck: json.or("downsample_in_bottleneck", false)?,
            dilates: false,
        })
    }
}

/// A ResNet with basic or bottleneck blocks and without its head, with transformers' weight names.
#[derive(Debug, Module)]
#[module(config = Config)]
pub(super) struct Trunk {
    #[module(rename = "embedder.embedder")]
    stem: ConvNorm,
    /// A deep stem's others.
    #[module(rename = "embedder.more")]
    more: Option<Vec<ConvNorm>>,
    #[module(rename = "encoder.stages")]
    stages: Vec<Stage>,
    #[module(value = config.clone())]
    config: Config,
}

#[derive(Debug, Module)]
struct Stage {
    layers: Vec<Block>,
}

#[derive(Debug, Module)]
struct Block {
    shortcut: Option<ConvNorm>,
    /// One that follows a mean, in the place of a stride.
    pooled: Option<ConvNorm>,
    layer: Vec<ConvNorm>,
    /// The two layers of a squeeze and excitation.
    se: Option<Vec<Conv>>,
}

#[derive(Debug, Module)]
struct ConvNorm {
    convolution: Conv,
    normalization: BatchNorm,
}

impl Trunk {
    /// The last stage's result, for normalized pixels with the axes `b`, `c`, `h` and `w`.
    pub fn forward(&self, pixels: Tensor) -> Tensor {
        let x = self.stem.forward(pixels.transpose(["h", "w", "c"]), [2, 1]).relu();
        let x = self.more.iter().flatten().fold(x, |x, it| it.forward(x, [1, 1]).relu());
        let mut x = x.max_pool(["h", "w"], Window::new(3).stride(2).pad(1, 1));
        for (i, stage) in self.stages.iter().enumerate() {
            let dilates = self.config.dilates && i + 1 == self.stages.len();
            for (j, block) in stage.layers.iter().enumerate() {
                let halves = j == 0 && !dilates && (i > 0 || self.config.downsample_in_first_stage);
                // A dilated stage's first filter still sees neighbours.
                let steps = [
                    1 + usize::from(halves),
                    1 + usize::from(dilates && j > 0),
                    1 + usize::from(dilates),
                ];
                x = block.call(|block, x| block.forward(x, steps, &self.config), x);
            }
        }
        x
    }
}

impl Block {
    /// The layer that has the stride has the `first` dilation.
    fn forward(&self, x: Tensor, [stride, first, later]: [usize; 3], config: &Config) -> Tensor {
        let strided = usize::from(self.layer.len() == 3 && !config.downsample_in_bottleneck);
        let mut y = x;
        for (i, layer) in self.layer.iter().enumerate() {
            y = layer.forward(
                if i == 0 { y } else { y.relu() },
                if i == strided { [stride, first] } else { [1, later] },
            );
        }
        if let Some([reduce, expand]) = self.se.as_deref() {
            y = excited(y, [reduce, expand], Tensor::relu);
        }
        let mean = || {
            if stride > 1 {
                x.avg_pool(["h", "w"], Window::new(2).stride(2).ceil().exclude_pad())
            } else {
                x
            }
        };
        let x = self.pooled.as_ref().map_or(x, |it| it.forward(mean(), [1, 1]));
        (y + self.shortcut.as_ref().map_or(x, |it| it.forward(x, [stride, 1]))).relu().tap("")
    }
}

impl ConvNorm {
    fn forward(&self, x: Tensor, [stride, dilation]: [usize; 2]) -> Tensor {
        let reach = self.convolution.weight.dim(-1) / 2;
        let options = Convolution::new()
            .stride(stride)
            .dilation(if reach > 0 { dilation } else { 1 })
            .pad(reach * dilation);
        self.normalization.forward(convolve(&self.convolution, x, options), "c")
    }
}

/// Transformers' name for a tensor of timm's or torchvision's ResNet. `is_deep` says whether its stem has three layers, and `is_pooled` whether its shortcuts take means.
pub(super) fn from_timm(name: &str, [is_deep, is_pooled]: [bool; 2]) -> String {
    let kind = |is_norm: bool| if is_norm { "normalization" } else { "convolution" };
    let index = |part: &str| {
        part.trim_start_matches(char::is_alphabetic).parse::<usize>().unwrap_or(1).saturating_sub(1)
    };
    match Vec::from_iter(name.split('.'))[..] {
        ["bn1", end] if is_deep => format!("embedder.more.1.normalization.{end}"),
        [first @ ("conv1" | "bn1"), end] => {
            format!("embedder.embedder.{}.{end}", kind(first == "bn1"))
        }
        ["conv1", at @ ("0" | "1"), end] => format!("embedder.embedder.{}.{end}", kind(at == "1")),
        ["conv1", at @ ("3" | "4" | "6"), end] => {
            format!("embedder.more.{}.{}.{end}", u8::from(at == "6"), kind(at == "4"))
        }
        [stage, block, ref rest @ ..] if stage.starts_with("layer") => {
            let inner = match *rest {
                ["downsample", at, end] if is_pooled => format!("pooled.{}.{end}", kind(at == "2")),
                ["downsample", at, end] => format!("shortcut.{}.{end}", kind(at == "1")),
                ["se", layer @ ("fc1" | "fc2"), end] => format!("se.{}.{end}", index(layer)),
                [layer, end] if layer.starts_with("conv") || layer.starts_with("bn") => {
                    format!("layer.{}.{}.{end}", index(layer), kind(layer.starts_with("bn")))
                }
                _ => rest.join("."),
            };
            format!("encoder.stages.{}.layers.{block}.{inner}", index(stage))
        }
        _ => name.into(),
    }
}

pub(crate) fn add(
    builder: &mut ArtifactBuilder,
    files: &Folder,
    options: &ModelOptions,
) -> Result<()> {
    let imagenet = json!({ "size": 224, "image_mean": [0.485, 0.456, 0.406], "image_std": [0.229, 0.224, 0.225] });
    let (json, vision) = (files.config()?, Vision::read(files, options, "ConvNext", imagenet)?);
    let config = Config::read(&json)?;
    let weights =
        options.store(&files.weights()?.renamed(
            |name| match name.starts_with("classifier.") {
                true => vision.classifies.then(|| name.into()),
                false if name.ends_with("num_batches_tracked") => None,
                false => Some(format!("resnet.{}", name.trim_start_matches("resnet."))),
            },
        )?)?;
    let trunk = Trunk::from_weights_with(&weights.at("resnet"), &config)?;
    let head =
        vision.classifies.then(|| Linear::from_weights(&weights.at("classifier.1"))).transpose()?;
    vision.add_pooled(builder, (&trunk, &weights), options, head, |trunk, pixels| {
        trunk.forward(pixels).mean(["h", "w"])
    })
}
