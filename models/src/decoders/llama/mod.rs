//! Llama 2 and 3, SmolLM2, Mistral, Mixtral, Phi-3, Qwen2, Qwen3 and Qwen3-MoE.

pub(crate) mod config;
pub(crate) mod experts;
pub(crate) mod model;
pub(crate) mod rope;

pub(crate) use config::Config;
use model::Llama;
use zmlc_compiler::{ArtifactBuilder, Result, prelude::*};

use crate::{
    Folder, Json, ModelOptions, TextAssets,
    blocks::{tie, unfuse},
    decoders::add_built_in,
    options::context_within,
};

pub(crate) const ENDS: [&str; 2] = ["model.embed_tokens.weight", "lm_head.weight"];

pub(crate) fn add(
    builder: &mut ArtifactBuilder,
    files: &Folder,
    options: &ModelOptions,
) -> Result<()> {
    let json = files.config()?;
    let (config, text) = (Config::new(&json)?, TextAssets::read(files, options)?);
    // Before any weights are downloaded.
    context_within(options.shapes.context, config.max_context, config.max_context)?;
    let weights = as_configured(&files.weights()?, &json.get::<String>("model_type")?, &json)?;
    add_parts(builder, config, weights, &text, options)
}

/// A layer takes a bias or a norm for its heads if it finds one, but in transformers only if its family and its config say so.
/// This leaves out the others.
pub(crate) fn as_configured(weights: &Weights, family: &str, json: &Json) -> Result<Weights> {
    let normalizes = family.starts_with("qwen3") || family.starts_with("gemma3");
    let may_have_bias = normalizes || ["llama", "gemma2"].contains(&family);
    let attention_bias = may_have_bias && json.or("attention_bias", false)?;
    let mlp_bias = family == "llama" && json.or("mlp_bias", false)?;
    let is_read = |name: &str| match Vec::from_iter(name.rsplit('.'))[..] {
        ["bias", "q_proj" | "k_proj" | "v_proj", ..] if family == "qwen2" => true,
        ["bias", _, "self_attn", ..] => attention_bias,
        ["bias", _, "mlp", ..] => mlp_bias,
        ["bias", "lm_head"] | ["inv_freq", ..] => false,
        ["weight", "q_norm" | "k_norm", ..] => normalizes,
        _ => true,
    };
    for (name, _) in weights.iter() {
        if let Some(layer) = name.strip_suffix("q_proj.weight").filter(|_| normalizes) {
            weights.shape(&format!("{layer}q_norm.weight"))?;
            weights.shape(&format!("{layer}k_norm.weight"))?;
        }
    }
    Ok(weights.renamed(|name| is_read(name).then(|| name.into()))?)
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
    let mut text = text.clone();
    (text.settings.original_context, text.settings.rereads) =
        (config.rope.original_context(), config.rereads);
    let model = Llama::from_weights_with(&weights, &Config { tied, ..config })?;
    add_built_in(builder, (&model, &model.rows()), &weights, &text, options)
}
