use zmlc_compiler::{
    nn::{Attention, Embedding, LayerNorm, Linear},
    prelude::*,
};

use super::Config;

/// A BERT encoder, with transformers' weight names.
#[derive(Debug, Module)]
#[module(config = Config)]
pub struct Bert {
    embeddings: Embeddings,
    #[module(rename = "encoder.layer", len = config.layers)]
    layers: Vec<Layer>,
}

#[derive(Debug, Module)]
#[module(config = Config)]
struct Embeddings {
    word_embeddings: Embedding,
    position_embeddings: Embedding,
    token_type_embeddings: Embedding,
    #[module(rename = "LayerNorm", map = |norm| norm.with_eps(config.eps))]
    norm: LayerNorm,
}

#[derive(Debug, Module)]
#[module(config = Config)]
struct Layer {
    #[module(rename = "attention.self.query")]
    query: Linear,
    #[module(rename = "attention.self.key")]
    key: Linear,
    #[module(rename = "attention.self.value")]
    value: Linear,
    #[module(rename = "attention.output")]
    attention_output: Residual,
    #[module(rename = "intermediate.dense")]
    intermediate: Linear,
    output: Residual,
    #[module(value = config.clone())]
    config: Config,
}

#[derive(Debug, Module)]
#[module(config = Config)]
struct Residual {
    dense: Linear,
    #[module(rename = "LayerNorm", map = |norm| norm.with_eps(config.eps))]
    norm: LayerNorm,
}

impl Bert {
    /// The features `d` of each of `ids`, which lie along `s`. `real` is false at padding.
    pub fn forward(&self, (ids, real): (Tensor, Tensor)) -> Tensor {
        let Embeddings { word_embeddings, position_embeddings, token_type_embeddings, norm } =
            &self.embeddings;
        let look_up = |table: &Embedding, ids| table.forward(ids).convert(DType::F32);
        let positions = Tensor::arange(("s", ids.dim("s")), DType::I32);
        let x = look_up(word_embeddings, ids)
            + look_up(token_type_embeddings, Tensor::new(0))
            + look_up(position_embeddings, positions);
        self.layers.iter().fold(norm.forward(x), |x, layer| layer.call(Layer::forward, (x, real)))
    }

    pub(super) fn vocabulary(&self) -> usize {
        self.embeddings.word_embeddings.weight.dim("vocab")
    }

    pub(super) fn positions(&self) -> usize {
        self.embeddings.position_embeddings.weight.dim("vocab")
    }
}

impl Layer {
    fn forward(&self, (x, real): (Tensor, Tensor)) -> Tensor {
        let heads = |linear: &Linear| {
            linear.forward(x).split_axis("d", [("h", Some(self.config.heads)), ("hd", None)])
        };
        let mixed = Attention::new().mask(real.rename("s", "k")).forward(
            heads(&self.query),
            heads(&self.key),
            heads(&self.value),
        );
        let x = self.attention_output.forward(mixed.merge(["h", "hd"], "d"), x);
        self.output.forward((self.config.activation)(self.intermediate.forward(x)), x).tap("")
    }
}

impl Residual {
    fn forward(&self, update: Tensor, x: Tensor) -> Tensor {
        self.norm.forward(self.dense.forward(update) + x)
    }
}
