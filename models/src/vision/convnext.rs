//! ConvNeXt and its second version, with timm's names.

use zmlc_compiler::{
    nn::{Conv, LayerNorm, Linear},
    prelude::*,
};

use super::{padded, patchwise};

#[derive(Debug, Module)]
pub(super) struct ConvNext {
    #[module(rename = "stem.0")]
    patches: Conv,
    #[module(rename = "stem.1")]
    stem_norm: Norm,
    stages: Vec<Stage>,
    #[module(rename = "head.norm")]
    norm: Norm,
}

#[derive(Debug, Module)]
struct Norm(#[module(flatten, map = |norm| norm.with_eps(1e-6))] LayerNorm);

#[derive(Debug, Module)]
struct Stage {
    downsample: Option<Downsample>,
    blocks: Vec<Block>,
}

#[derive(Debug, Module)]
struct Downsample(Norm, Conv);

#[derive(Debug, Module)]
struct Block {
    conv_dw: Conv,
    norm: Norm,
    /// The smallest models have these as pointwise convolutions.
    #[module(rename = "mlp.fc1")]
    up: Pointwise,
    /// The second version scales each channel by its strength beside the others'.
    #[module(rename = "mlp.grn")]
    response: Option<Pointwise>,
    #[module(rename = "mlp.fc2")]
    down: Pointwise,
    #[axes(c)]
    gamma: Option<Tensor>,
}

#[derive(Debug, Module)]
struct Pointwise {
    weight: Tensor,
    bias: Tensor,
}

impl Pointwise {
    fn forward(&self, x: Tensor) -> Tensor {
        Linear::new(self.weight.reshape([self.weight.dim(0), self.weight.dim(1)]), Some(self.bias))
            .forward(x)
    }
}

impl Block {
    fn forward(&self, x: Tensor) -> Tensor {
        let mut y = self.up.forward(self.norm.0.forward(padded(&self.conv_dw, x, 1))).gelu();
        if let Some(Pointwise { weight, bias }) = &self.response {
            let ([weight, bias], strength) = (
                [weight, bias].map(|it| it.convert(DType::F32).named(["c"])),
                y.square().sum(["h", "w"]).sqrt(),
            );
            y = y * (strength / (strength.mean("c") + 1e-6) * weight + 1) + bias;
        }
        (x + self.gamma.iter().fold(self.down.forward(y), |y, it| y * it.convert(DType::F32)))
            .tap("")
    }
}

impl ConvNext {
    /// The features before the classifier.
    pub fn forward(&self, pixels: Tensor) -> Tensor {
        let x =
            self.stem_norm.0.forward(patchwise(&self.patches, pixels.transpose(["h", "w", "c"])));
        let x = self.stages.iter().fold(x, |x, stage| {
            let x = stage
                .downsample
                .iter()
                .fold(x, |x, Downsample(norm, conv)| patchwise(conv, norm.0.forward(x)));
            stage.blocks.iter().fold(x, |x, block| block.call(Block::forward, x))
        });
        self.norm.0.forward(x.mean(["h", "w"]))
    }
}
