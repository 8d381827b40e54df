//! Whisper's encoder. `driver/whisper.py` has its weights, and the same network in ONNX.

use zmlc::{
    nn::{Attention, Conv, LayerNorm, Linear},
    ops::Convolution,
    prelude::*,
};

const HEADS: usize = 6;

#[derive(Module)]
pub struct Encoder {
    #[module(map = |conv| conv.with(Convolution::new().pad(1)))]
    conv1: Conv,
    #[module(map = |conv| conv.with(Convolution::new().pad(1).stride(2)))]
    conv2: Conv,
    #[axes(s, d)]
    positions: Tensor,
    layers: Vec<Layer>,
    norm: LayerNorm,
}

#[derive(Module)]
struct Layer {
    attention_norm: LayerNorm,
    query: Linear,
    key: Linear,
    value: Linear,
    output: Linear,
    mlp_norm: LayerNorm,
    up: Linear,
    down: Linear,
}

impl Encoder {
    /// Takes a spectrogram as `[b, d, s]`, and gives half as many frames as `[b, s, d]`.
    pub fn forward(&self, features: Tensor) -> Tensor {
        let x = self.conv2.forward(self.conv1.forward(features).gelu()).gelu();
        let x = x.swap_axes("d", "s") + self.positions;
        self.norm.forward(self.layers.iter().fold(x, |x, layer| layer.forward(x)))
    }
}

impl Layer {
    fn forward(&self, x: Tensor) -> Tensor {
        let normed = self.attention_norm.forward(x);
        let [q, k, v] = [&self.query, &self.key, &self.value].map(|linear| {
            linear.forward(normed).split_axis("d", [("h", Some(HEADS)), ("hd", None)])
        });
        let x = x + self.output.forward(Attention::new().forward(q, k, v).merge(["h", "hd"], "d"));
        x + self.down.forward(self.up.forward(self.mlp_norm.forward(x)).gelu())
    }
}
