//! The parts that model families have in common, for a family of your own too.
//!
//! Most language models are a [`Stack`] of layers that differ only in their [`Mixer`]. Such a family reads a [`Config`],
//! changes what is its own, and hands both to a [`Checkpoint`].

mod checkpoint;
mod config;
mod feed_forward;
mod layout;
mod multi_head;
mod relative_bias;
pub(crate) mod rope;
mod rows;
mod self_attention;
mod stack;

use zmlc_compiler::{Result, nn::Embedding, prelude::*};

pub use self::{
    checkpoint::Checkpoint,
    config::{Config, Layer},
    feed_forward::{FeedForward, GATED, Layers, Mlp},
    layout::{Part, stacked, tie, unfuse, with_parts_renamed},
    multi_head::{Heads, MultiHead},
    rows::Rows,
    self_attention::{Norm, SelfAttention},
    stack::{Ends, Mixer, Stack},
};
pub(crate) use self::{
    checkpoint::settled,
    multi_head::{Memory, through_layers},
    relative_bias::RelativeBias,
};
use crate::Json;

/// A function of each feature alone.
pub type Activation = fn(Tensor) -> Tensor;

/// The one that a config names under `key`.
pub fn activation(json: &Json, key: &str, default: &str) -> Result<Activation> {
    named_activation(&json.or(key, default.to_owned())?).ok_or_else(|| {
        json.unsupported(key, "gelu, gelu_new, gelu_pytorch_tanh, quick_gelu, relu and silu")
    })
}

pub(crate) fn named_activation(name: &str) -> Option<Activation> {
    Some(match name {
        "gelu" | "gelu_python" => Tensor::gelu,
        "gelu_new" | "gelu_fast" | "gelu_pytorch_tanh" => Tensor::gelu_tanh,
        "quick_gelu" => Tensor::quick_gelu,
        "relu" => Tensor::relu,
        "silu" | "swish" => Tensor::silu,
        _ => return None,
    })
}

/// The rows of a table, as `f32`.
pub fn look_up(table: &Embedding, ids: Tensor) -> Tensor {
    table.forward_nonnegative(ids).convert(DType::F32)
}
