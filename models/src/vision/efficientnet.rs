//! EfficientNet, its lite models and its second version, with timm's names.

use zmlc_compiler::{
    nn::{BatchNorm, Conv},
    ops::Convolution,
    prelude::*,
};

use super::{convolve, excited, padded};
use crate::blocks::Activation;

/// That of each stage's first block.
const STRIDES: [usize; 7] = [1, 2, 2, 2, 1, 2, 1];

#[derive(Debug, Clone, Copy)]
pub(super) struct Config {
    /// Whether it comes from TensorFlow, which pads more after than before, and has a larger epsilon.
    pub is_ported: bool,
    pub activation: Activation,
}

#[derive(Debug, Module)]
#[module(config = Config)]
pub(super) struct EfficientNet {
    #[module(flatten, config = (*config, ["conv_stem", "bn1"]))]
    stem: Unit,
    blocks: Vec<Vec<Block>>,
    #[module(flatten, config = (*config, ["conv_head", "bn2"]))]
    head: Unit,
}

/// A convolution and its norm, under these names.
#[derive(Debug, Module)]
#[module(config = (Config, [&'static str; 2]))]
struct Unit {
    #[module(rename = config.1[0])]
    conv: Conv,
    #[module(rename = config.1[1], map = |norm| norm.with_eps(if config.0.is_ported { 1e-3 } else { 1e-5 }))]
    norm: BatchNorm,
    #[module(value = config.0)]
    config: Config,
}

#[derive(Debug, Module)]
#[module(custom_load)]
struct Block {
    /// Each is followed by the activation. The last has the stride.
    inner: Vec<Unit>,
    se: Vec<Conv>,
    projection: Option<Unit>,
}

impl FromWeights<Config> for Block {
    fn load(weights: &Weights, config: &Config) -> zmlc_compiler::Result<Block> {
        let has = |name: &&str| !weights.at(name).is_empty();
        let order: &[&str] = if has(&"conv_pwl") {
            &["conv_exp", "conv_pw", "conv_dw", "conv_pwl"]
        } else {
            &["conv", "conv_dw", "conv_pw"]
        };
        let units = order
            .iter()
            .copied()
            .filter(has)
            .zip(["bn1", "bn2", "bn3"])
            .map(|(conv, norm)| Unit::load(weights, &(*config, [conv, norm])));
        let mut inner: Vec<Unit> = units.collect::<zmlc_compiler::Result<_>>()?;
        let projection = inner.pop_if(|_| !has(&"conv"));
        let se = ["se.conv_reduce", "se.conv_expand"]
            .into_iter()
            .filter(|_| has(&"se"))
            .map(|it| Conv::from_weights(&weights.at(it)));
        Ok(Block { inner, se: se.collect::<zmlc_compiler::Result<_>>()?, projection })
    }
}

impl Unit {
    fn forward(&self, x: Tensor, stride: usize) -> Tensor {
        let y = if self.config.is_ported {
            convolve(&self.conv, x, Convolution::new().stride(stride).pad_same())
        } else {
            padded(&self.conv, x, stride)
        };
        self.norm.forward(y, "c")
    }

    fn activated(&self, x: Tensor, stride: usize) -> Tensor {
        (self.config.activation)(self.forward(x, stride))
    }
}

impl Block {
    fn forward(&self, x: Tensor, stride: usize) -> Tensor {
        let mut y = self.inner.iter().zip(1..).fold(x, |y, (unit, number)| {
            unit.activated(y, if number == self.inner.len() { stride } else { 1 })
        });
        if let ([reduce, expand], Some(unit)) = (&self.se[..], self.inner.last()) {
            y = excited(y, [reduce, expand], unit.config.activation);
        }
        let y = self.projection.iter().fold(y, |y, it| it.forward(y, 1));
        if stride == 1 && y.dim("c") == x.dim("c") { x + y } else { y }
    }
}

impl EfficientNet {
    /// The mean of each channel before the classifier.
    pub fn forward(&self, pixels: Tensor) -> Tensor {
        let x = self.stem.activated(pixels.transpose(["h", "w", "c"]), 2);
        let blocks = self.blocks.iter().zip(STRIDES).flat_map(|(stage, stride)| {
            stage.iter().zip([stride].into_iter().chain(std::iter::repeat(1)))
        });
        self.head
            .activated(blocks.fold(x, |x, (block, stride)| block.forward(x, stride)), 1)
            .mean(["h", "w"])
    }
}
