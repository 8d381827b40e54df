//! Language models, and the packaging of any one for `zmlc-text`.

pub(crate) mod bart;
mod caches;
pub(crate) mod deepseek;
mod encoding;
mod entries;
pub(crate) mod gemma;
pub(crate) mod gemma4;
pub(crate) mod gguf;
pub(crate) mod glm4_moe;
pub(crate) mod gpt2;
pub(crate) mod gpt_oss;
pub(crate) mod lfm2;
pub(crate) mod llama;
pub(crate) mod qwen3_5;
pub(crate) mod qwen_vl;
mod sampling;
mod seq2seq;
pub(crate) mod smollm3;
pub(crate) mod smolvlm;
pub(crate) mod t5;

use zmlc_compiler::{
    ArtifactBuilder, Error, Result, Sharding,
    nn::{KvCache, Step},
    prelude::*,
    runtime::{Mesh, Signature},
};

pub use self::caches::CacheSpec;
use self::caches::{Caches, PAGE};
use crate::{ModelOptions, TextAssets, blocks::Rows, files::unused};

/// A language model that continues text. [`add_decoder`] gives one its entries, and with them batching,
/// prefix reuse and speculation.
pub trait Decoder: Module {
    /// The longest context that it was trained for.
    fn max_context(&self) -> usize;

    /// For each layer that has a cache, its number of key heads and the features of each. A model whose layers
    /// do not all attend to the whole text implements [`caches`](Self::caches) instead.
    fn cache_sizes(&self) -> Vec<[usize; 2]> {
        Vec::new()
    }

    /// What each layer that has a cache remembers.
    fn caches(&self) -> Vec<CacheSpec> {
        self.cache_sizes()
            .into_iter()
            .map(|[heads, features]| CacheSpec::attention(heads, features))
            .collect()
    }

    /// Reads `ids`, which lie along `s`. Gives the updated caches, and `f32` logits for the tokens that
    /// [`Step::last`] picks, with the vocabulary as their last axis.
    ///
    /// The tokens may be those of several sequences, so they must meet only in [`Step::attend`], [`Step::recur`] and the layers that take a step. [`add_decoder`] checks that.
    fn forward(&self, ids: Tensor, step: &Step, caches: Vec<KvCache>) -> (Tensor, Vec<KvCache>);

    /// How to split one of its programs for [`ModelOptions::tensor_parallel`]. By default, each device has some of the cache's heads, and
    /// its part of each weight whose field [declares a split](zmlc_compiler::Tree::split_along).
    fn sharding(&self, signature: &Signature, devices: usize) -> Result<Sharding> {
        let mut sharding = Sharding::new(Mesh::new([("model", devices)])?).split_declared("model");
        if signature.weights().all(|it| it.source().is_none_or(|it| it.split.is_none())) {
            return Err(Error::Invalid("tensor parallelism does not apply to this model, since none of its weights declares a split".into()));
        }
        for (name, heads) in
            signature.inputs().filter_map(|it| Some((&it.name, it.shape.dim("h").ok()?)))
        {
            if !heads.is_multiple_of(devices) {
                let counts = (1..=heads)
                    .filter(|&count| heads.is_multiple_of(count))
                    .map(|count| count.to_string());
                return Err(Error::Invalid(format!(
                    "the model's {heads} key heads cannot be split over {devices} devices\n  help: choose from {}",
                    Vec::from_iter(counts).join(", ")
                )));
            }
            sharding = sharding.split_in(name, "h", "model");
        }
        Ok(sharding)
    }
}

/// Adds a language model: the entries `generate` and `generate_batch`, those that choose tokens, its weights and its assets.
/// An accelerator among the builder's targets so far gets batches and a cache of its own size.
///
/// `weights` are those that `model` was loaded from, after [`ModelOptions::store`].
pub fn add_decoder<D: Decoder>(
    builder: &mut ArtifactBuilder,
    model: &D,
    weights: &Weights,
    text: &TextAssets,
    options: &ModelOptions,
) -> Result<()> {
    check_tokens_stay_apart(model)?;
    let dtype = options.cache_dtype_for(weights, &[])?;
    let programs = entries::add(builder, (model, dtype), weights, text, options)?;
    // A matrix that is read without the order of its columns would be another.
    unused::refuse(
        &weights.renamed(|name| name.ends_with("column_order").then(|| name.into()))?,
        &programs,
    )
}

/// Otherwise a text would depend on how its prompt is cut, and on the other sequences of its batch.
fn check_tokens_stay_apart<D: Decoder>(model: &D) -> Result<()> {
    const TOKENS: usize = 7;
    let forward = |model: &D, (ids, start, len, caches)| {
        model.forward(ids, &Step::single(TOKENS, start, len), caches)
    };
    let caches = Caches::new(model.caches(), DType::F32, PAGE)?.whole(PAGE);
    let inputs = (shape![s = TOKENS; i32], shape![; i32], shape![; i32], donated(caches));
    match trace(model, forward, inputs)?.where_tokens_meet(0, 2) {
        None => Ok(()),
        Some(place) => Err(Error::Invalid(format!(
            "a decoder's tokens must meet only in `Step::attend` and `Step::recur`, since a call may hold a part of a text, or several texts, but they meet at {place}"
        ))),
    }
}

/// [`add_decoder`] for a model whose attention takes `rows`, and which must account for its checkpoint's tensors.
pub(crate) fn add_checked<D: Decoder>(
    builder: &mut ArtifactBuilder,
    (model, rows): (&D, &[Rows]),
    weights: &Weights,
    text: &TextAssets,
    options: &ModelOptions,
) -> Result<()> {
    check_tokens_stay_apart(model)?;
    let dtype = options.cache_dtype_for(weights, rows)?;
    unused::refuse(weights, &entries::add(builder, (model, dtype), weights, text, options)?)
}
