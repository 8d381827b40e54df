//! ResNet, for image classification and embeddings.

use serde_json::json;
use zmlc_compiler::{
    ArtifactBuilder, Result,
    nn::{BatchNorm, Conv, Linear},
    ops::{Convolution, Window},
    prelude::*,
};

use crate::{Folder, ModelOptions, vision::Vision};

/// What the weights of a ResNet do not say: where it halves the image.
#[derive(Debug, Clone)]
struct Config {
    /// Whether the first stage halves it too.
    downsample_in_first_stage: bool,
    /// Whether a bottleneck does so in its first convolution, and not in its second.
    downsample_in_bottleneck: bool,
}

/// A ResNet with basic or bottleneck blocks, with transformers' weight names.
#[derive(Debug, Module)]
#[module(config = Config)]
struct ResNet {
    resnet: Trunk,
    #[module(rename = "classifier.1")]
    classifier: Linear,
}

#[derive(Debug, Module)]
#[module(config = Config)]
struct Trunk {
    #[module(rename = "embedder.embedder")]
    stem: ConvNorm,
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
    layer: Vec<ConvNorm>,
}

#[derive(Debug, Module)]
struct ConvNorm {
    convolution: Conv,
    normalization: BatchNorm,
}

impl ResNet {
    /// The logits of each `class`, for normalized pixels with the axes `c`, `h` and `w`.
    fn forward(&self, pixels: Tensor) -> Tensor {
        self.classifier.forward(self.resnet.forward(pixels)).rename("c", "class")
    }
}

impl Trunk {
    /// The mean of each channel `c` of the last stage.
    fn forward(&self, pixels: Tensor) -> Tensor {
        let x = self.stem.forward(pixels.transpose(["h", "w", "c"]), 2).relu();
        let mut x = x.max_pool(["h", "w"], Window::new(3).stride(2).pad(1, 1));
        for (i, stage) in self.stages.iter().enumerate() {
            for (j, block) in stage.layers.iter().enumerate() {
                let stride =
                    if j == 0 && (i > 0 || self.config.downsample_in_first_stage) { 2 } else { 1 };
                x = block.call(|block, x| block.forward(x, stride, &self.config), x);
            }
        }
        x.mean(["h", "w"])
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
    options: &ModelOptions,
) -> Result<()> {
    let imagenet = json!({ "size": 224, "image_mean": [0.485, 0.456, 0.406], "image_std": [0.229, 0.224, 0.225] });
    let (json, vision) = (files.config()?, Vision::read(files, options, "ConvNext", imagenet)?);
    json.expect("hidden_act", "relu")?;
    let config = Config {
        downsample_in_first_stage: json.or("downsample_in_first_stage", false)?,
        downsample_in_bottleneck: json.or("downsample_in_bottleneck", false)?,
    };
    let weights =
        options.store(&files.weights()?.renamed(
            |name| match name.starts_with("classifier.") {
                true => vision.classifies.then(|| name.into()),
                false if name.ends_with("num_batches_tracked") => None,
                false => Some(format!("resnet.{}", name.trim_start_matches("resnet."))),
            },
        )?)?;
    if vision.classifies {
        return vision.add(
            builder,
            (&ResNet::from_weights_with(&weights, &config)?, &weights),
            options,
            ResNet::forward,
        );
    }
    let trunk = Trunk::from_weights_with(&weights.at("resnet"), &config)?;
    vision.add(builder, (&trunk, &weights), options, |trunk, pixels| {
        trunk.forward(pixels).rename("c", "d")
    })
}
