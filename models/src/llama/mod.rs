//! Llama 2 and 3, SmolLM2, Mistral, Mixtral, Phi-3, Qwen2, Qwen3 and Qwen3-MoE.

pub(crate) mod config;
pub(crate) mod experts;
pub(crate) mod model;
pub(crate) mod parallel;
pub(crate) mod rope;

pub use config::Config;
pub use model::Llama;
use zmlc_compiler::{ArtifactBuilder, Result, prelude::*};

use crate::{
    Folder, ModelOptions, TextAssets, add_decoder,
    blocks::{tie, unfuse},
    options::context_within,
};

pub(crate) const ENDS: [&str; 2] = ["model.embed_tokens.weight", "lm_head.weight"];

pub(crate) fn add(
    builder: &mut ArtifactBuilder,
    files: &Folder,
    options: &ModelOptions,
) -> Result<()> {
    let (config, text) =
        (Config::new(&files.config()?, options.shapes.context)?, TextAssets::read(files, options)?);
    // Before any weights are downloaded.
    context_within(options.shapes.context, config.max_context, config.max_context)?;
    let weights = files
        .weights()?
        .renamed(|name| (!name.ends_with("rotary_emb.inv_freq")).then(|| name.into()))?;
    add_parts(builder, config, weights, &text, options)
}

/// `weights` have transformers' names.
pub(crate) fn add_parts(
    builder: &mut ArtifactBuilder,
    config: Config,
    weights: Weights,
    text: &TextAssets,
    options: &ModelOptions,
) -> Result<()> {
    let [queries, keys] =
        [config.heads, config.kv_heads].map(|heads| Some(heads * config.head_dim));
    let weights =
        unfuse(weights, "qkv_proj", &[("q_proj", queries), ("k_proj", keys), ("v_proj", keys)])?;
    let (weights, tied) = tie(experts::stacked(weights)?, ENDS, config.tied)?;
    let weights = options.store(&weights)?;
    add_decoder(
        builder,
        &Llama::from_weights_with(&weights, &Config { tied, ..config })?,
        &weights,
        text,
        options,
    )
}
