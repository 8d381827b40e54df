//! Llama 2 and 3, SmolLM2, Mistral, Qwen2 and Qwen3.

mod config;
mod gguf;
mod gguf_tokenizer;
mod model;
mod parallel;

pub use config::Config;
pub(crate) use gguf::{Header, add_gguf};
pub use model::Llama;
use zmlc_compiler::{ArtifactBuilder, Result, prelude::*};

use crate::{
    ModelOptions, TextAssets, add_decoder, folder::Folder, json::Json, options::context_within,
};

pub(crate) fn add(
    builder: &mut ArtifactBuilder,
    files: &Folder,
    json: &Json,
    options: &ModelOptions,
) -> Result<()> {
    let (config, text) = (Config::new(json)?, TextAssets::read(files)?);
    // Before any weights are downloaded.
    context_within(options.context, config.max_context, config.max_context)?;
    let derived = |name: &str| {
        name.ends_with("rotary_emb.inv_freq") || (config.tied && name == "lm_head.weight")
    };
    let weights = files.weights()?.renamed(|name| (!derived(name)).then(|| name.to_owned()))?;
    add_parts(builder, &config, &weights, &text, options)
}

fn add_parts(
    builder: &mut ArtifactBuilder,
    config: &Config,
    weights: &Weights,
    text: &TextAssets,
    options: &ModelOptions,
) -> Result<()> {
    let weights = options.store(weights)?;
    add_decoder(builder, &Llama::from_weights_with(&weights, config)?, &weights, text, options)
}
