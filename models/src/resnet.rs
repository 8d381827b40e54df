//! ResNet, for image classification.

use serde_json::{Value, json};
use zmlc_compiler::{
    ArtifactBuilder, Result,
    nn::{BatchNorm, Conv, Linear},
    ops::{Convolution, Window},
    prelude::*,
};

use crate::{
    ModelOptions,
    folder::Folder,
    json::Json,
    options::{bucket_sizes, not_for},
};

/// What the weights of a ResNet do not say: where it halves the image.
#[derive(Debug, Clone, Default)]
#[non_exhaustive]
pub struct Config {
    /// Whether the first stage halves it too.
    pub downsample_in_first_stage: bool,
    /// Whether a bottleneck does so in its first convolution, and not in its second.
    pub downsample_in_bottleneck: bool,
}

/// A ResNet with basic or bottleneck blocks, with transformers' weight names.
#[derive(Debug, Module)]
#[module(config = Config)]
pub struct ResNet {
    #[module(rename = "resnet.embedder.embedder")]
    stem: ConvNorm,
    #[module(rename = "resnet.encoder.stages")]
    stages: Vec<Stage>,
    #[module(rename = "classifier.1")]
    classifier: Linear,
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
    layer: Vec<ConvNorm>,
}

#[derive(Debug, Module)]
struct ConvNorm {
    convolution: Conv,
    normalization: BatchNorm,
}

impl ResNet {
    /// The logits of each `class`, for normalized pixels with the axes `c`, `h` and `w`.
    pub fn forward(&self, pixels: Tensor) -> Tensor {
        let x = self.stem.forward(pixels.transpose(["h", "w", "c"]), 2).relu();
        let mut x = x.max_pool(["h", "w"], Window::new(3).stride(2).pad(1, 1));
        for (i, stage) in self.stages.iter().enumerate() {
            for (j, block) in stage.layers.iter().enumerate() {
                let stride =
                    if j == 0 && (i > 0 || self.config.downsample_in_first_stage) { 2 } else { 1 };
                x = block.call(|block, x| block.forward(x, stride, &self.config), x);
            }
        }
        self.classifier.forward(x.mean(["h", "w"])).rename("c", "class")
    }
}

impl Block {
    fn forward(&self, x: Tensor, stride: usize, config: &Config) -> Tensor {
        let strided = usize::from(self.layer.len() == 3 && !config.downsample_in_bottleneck);
        let mut y = x;
        for (i, layer) in self.layer.iter().enumerate() {
            y = layer
                .forward(if i == 0 { y } else { y.relu() }, if i == strided { stride } else { 1 });
        }
        (y + self.shortcut.as_ref().map_or(x, |shortcut| shortcut.forward(x, stride)))
            .relu()
            .tap("")
    }
}

impl ConvNorm {
    fn forward(&self, x: Tensor, stride: usize) -> Tensor {
        let options = Convolution::new()
            .axes("c", ["h", "w"])
            .stride(stride)
            .pad(self.convolution.weight.dim(-1) / 2);
        self.normalization.forward(self.convolution.clone().with(options).forward(x), "c")
    }
}

pub(crate) fn add(
    builder: &mut ArtifactBuilder,
    files: &Folder,
    json: &Json,
    options: &ModelOptions,
) -> Result<()> {
    not_for(&options.context, "a context", "an image model")?;
    not_for(&options.lengths, "a length", "an image model")?;
    json.expect_architecture(&["ForImageClassification"])?;
    json.expect("hidden_act", "relu")?;
    let config = Config {
        downsample_in_first_stage: json.or("downsample_in_first_stage", false)?,
        downsample_in_bottleneck: json.or("downsample_in_bottleneck", false)?,
    };
    let (channels, pixels) =
        (json.size("num_channels", Some(3))?, Json::optional(files, "preprocessor_config.json")?);
    let side = match pixels.value("size") {
        Some(Value::Object(_)) => pixels.object("size")?.size("shortest_edge", None)?,
        _ => pixels.size("size", Some(224))?,
    };
    let weights = files
        .weights()?
        .renamed(|name| (!name.ends_with("num_batches_tracked")).then(|| name.to_owned()))?;
    let weights = options.store(&weights)?;
    let model = ResNet::from_weights_with(&weights, &config)?;

    let program = |batch: usize| {
        let program = trace(
            &model,
            ResNet::forward,
            shape![b = batch, c = channels, h = side, w = side; f32],
        )?;
        program.with_input_names(["pixel_values"])?.with_output_names(["logits"])
    };
    let batches = bucket_sizes("batch sizes", options.batches.as_deref(), &[1], 4096)?;
    let programs: Vec<Program> = batches.into_iter().map(program).collect::<Result<_>>()?;
    let settings = json!({
        "labels": json.value("id2label"),
        "side": side,
        "crop": pixels.or("crop_pct", 0.875)?,
        "mean": pixels.or("image_mean", vec![0.485, 0.456, 0.406])?,
        "std": pixels.or("image_std", vec![0.229, 0.224, 0.225])?,
    });
    builder
        .buckets("classify", &programs)
        .weights(&weights)
        .asset("classify.json", settings.to_string());
    Ok(())
}
