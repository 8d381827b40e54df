use zmlc_compiler::{
    nn::{Attention, Embedding, LayerNorm},
    prelude::*,
};

use super::Config;
use crate::blocks::{Heads, Layers, Mlp, MultiHead, RelativeBias, look_up};

/// An encoder of the BERT family, with transformers' weight names.
#[derive(Debug, Module)]
#[module(config = Config)]
pub(super) struct Bert {
    embeddings: Embeddings,
    #[module(rename = config.names.layers, len = config.layers)]
    layers: Vec<Layer>,
    /// MPNet's.
    #[module(rename = "encoder.relative_attention_bias", config = 128usize)]
    bias: Option<RelativeBias>,
}

#[derive(Debug, Module)]
#[module(config = Config)]
struct Embeddings {
    word_embeddings: Embedding,
    position_embeddings: Embedding,
    token_type_embeddings: Option<Embedding>,
    #[module(rename = "LayerNorm", map = |norm| norm.with_eps(config.eps))]
    norm: LayerNorm,
    #[module(value = config.padding)]
    padding: Option<usize>,
}

#[derive(Debug, Module)]
#[module(config = Config)]
struct Layer {
    #[module(config = Heads(config.names.attention, config.heads))]
    attention: MultiHead,
    #[module(rename = config.names.norms[0], map = |norm| norm.with_eps(config.eps))]
    attention_norm: LayerNorm,
    #[module(flatten, config = Layers(config.names.mlp, config.activation))]
    mlp: Mlp,
    #[module(rename = config.names.norms[1], map = |norm| norm.with_eps(config.eps))]
    output_norm: LayerNorm,
}

impl Bert {
    /// The features `d` of each of `ids`, which lie along `s`. `real` is false at padding.
    /// `second` is true at the tokens of a pair's second text.
    pub(super) fn forward(&self, ids: Tensor, real: Tensor, second: Option<Tensor>) -> Tensor {
        let (len, visible) = (ids.dim("s"), real.rename("s", "k"));
        let mask = self.bias.as_ref().map_or(visible, |bias| {
            let bias = bias.forward(Tensor::arange(("q", len), DType::I32), len, true);
            visible
                .expand(-2, ("h", bias.dim("h")))
                .expand(-2, ("q", len))
                .select(bias, f32::NEG_INFINITY)
        });
        self.layers.iter().fold(self.embeddings.forward(ids, second), |x, layer| {
            layer.call(Layer::forward, (x, mask))
        })
    }

    /// The sizes of its vocabulary and of its longest text.
    pub(super) fn sizes(&self) -> [usize; 2] {
        let Embeddings { word_embeddings, position_embeddings, padding, .. } = &self.embeddings;
        let positions =
            position_embeddings.weight.dim("vocab").saturating_sub(padding.map_or(0, |id| id + 1));
        [word_embeddings.weight.dim("vocab"), positions]
    }
}

impl Embeddings {
    fn forward(&self, ids: Tensor, second: Option<Tensor>) -> Tensor {
        let positions = match self.padding {
            None => Tensor::arange(("s", ids.dim("s")), DType::I32),
            // RoBERTa counts on from the padding token's id, and skips that token.
            Some(padding) => {
                ids.ne(padding).select(ids.ne(padding).convert(DType::I32).cumsum("s"), 0) + padding
            }
        };
        let types = second.map_or(Tensor::new(0), |second| second.convert(DType::I32));
        let x = self
            .token_type_embeddings
            .iter()
            .fold(look_up(&self.word_embeddings, ids), |x, table| x + look_up(table, types));
        self.norm.forward(x + look_up(&self.position_embeddings, positions))
    }
}

impl Layer {
    fn forward(&self, (x, mask): (Tensor, Tensor)) -> Tensor {
        let x = self
            .attention_norm
            .forward(self.attention.forward(x, &Attention::new().mask(mask)) + x);
        self.output_norm.forward(self.mlp.forward(x) + x).tap("")
    }
}
