//! A language model from a GGUF file alone.

mod config;
mod tokenizer;

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};
use zmlc_compiler::{ArtifactBuilder, Error, Result, Weights, runtime::shapes::Escaped};

use self::config::Config;
use crate::{
    Json, ModelOptions, TextAssets,
    decoders::{gemma, gpt2, llama},
    options::not_for,
};

/// The tensors that hold a factor for each rotary frequency, and what [`Header`] calls them.
const ROPE_FACTORS: [(&str, &str); 3] = [
    ("rope_freqs.weight", ""),
    ("rope_factors_short.weight", "short"),
    ("rope_factors_long.weight", "long"),
];

/// Tokens that end a turn in the usual chat formats. A file often lists only the one that ends a text.
const END_OF_TURN: [&str; 7] = [
    "<|eot_id|>",
    "<|eom_id|>",
    "<|end_of_text|>",
    "<|im_end|>",
    "<|endoftext|>",
    "<end_of_turn>",
    "<|end|>",
];

/// What a file says of its model's structure.
#[derive(Serialize, Deserialize)]
pub(crate) struct Header {
    /// Without the tokenizer's.
    metadata: Map<String, Value>,
    rope_factors: BTreeMap<String, Vec<f64>>,
    tied: bool,
}

impl Header {
    /// `weights` have the family's own names.
    pub fn add(
        &self,
        builder: &mut ArtifactBuilder,
        (weights, origin): (Weights, &str),
        text: &TextAssets,
        options: &ModelOptions,
    ) -> Result<()> {
        not_for(&options.shapes.ignored.first(), "ignoring a setting", "a GGUF file")?;
        match Config::new(self, origin)? {
            Config::Llama(config) => llama::add_parts(builder, config, weights, text, options),
            Config::Gemma(config) => gemma::add_parts(builder, config, weights, text, options),
            Config::Gpt2(config) => gpt2::add_parts(builder, config, weights, text, options),
        }
    }
}

pub(crate) fn add(
    builder: &mut ArtifactBuilder,
    weights: &Weights,
    options: &ModelOptions,
) -> Result<Header> {
    let json = Json { origin: weights.origin().to_owned(), fields: weights.metadata().clone() };
    let metadata = json.fields.iter().filter(|(key, _)| !key.starts_with("tokenizer."));
    let factors = ROPE_FACTORS.iter().filter(|it| weights.contains(it.0)).map(|&(name, key)| {
        Ok((key.to_owned(), weights.read(name)?.scalars().map(|each| each.to_f64()).collect()))
    });
    let header = Header {
        metadata: metadata.map(|(key, value)| (key.clone(), value.clone())).collect(),
        rope_factors: factors.collect::<Result<_>>()?,
        tied: !weights.contains("output.weight"),
    };
    // Another architecture is a better cause to name than its tokenizer.
    Config::new(&header, &json.origin)?;
    let (family, mut unknown) = (json.get::<String>("general.architecture")?, None);
    let renamed = weights.renamed(|name| {
        let is_used = !ROPE_FACTORS.iter().any(|it| it.0 == name);
        is_used
            .then(|| rename(&family, name).or_else(|| unknown.replace(name.to_owned()).and(None)))?
    })?;
    if let Some(name) = unknown {
        let name = Escaped(&name);
        return Err(Error::Invalid(format!(
            "{} has a tensor `{name}`, which is no part of zmlc's {family}",
            json.origin
        )));
    }
    header.add(builder, (renamed, &json.origin), &assets(&json)?, options).map(|()| header)
}

fn assets(json: &Json) -> Result<TextAssets> {
    let tokens: Vec<String> = json.get("tokenizer.ggml.tokens")?;
    let id = |role: &str| json.find::<u32>(&format!("tokenizer.ggml.{role}_token_id"));
    let text =
        |id: Option<u32>| id.and_then(|id| tokens.get(id as usize)).cloned().unwrap_or_default();
    let turn_ends = (0..)
        .zip(&tokens)
        .filter(|(_, token)| END_OF_TURN.contains(&token.as_str()))
        .map(|(id, _)| id);
    let mut assets = TextAssets::new(tokenizer::build(json, &tokens)?.to_string());
    let settings = &mut assets.settings;
    settings
        .stop_ids
        .extend([id("eos")?, id("eot")?, id("eom")?].into_iter().flatten().chain(turn_ends));
    settings.chat_template = json.find("tokenizer.chat_template")?;
    settings.tool_template = json.find("tokenizer.chat_template.tool_use")?;
    (settings.bos_token, settings.eos_token) = (text(id("bos")?), text(id("eos")?));
    // The format itself misspells the separator.
    for (role, name) in
        [("unknown", "unk"), ("seperator", "sep"), ("padding", "pad"), ("mask", "mask")]
    {
        settings
            .special_tokens
            .extend(id(role)?.map(|id| (format!("{name}_token"), text(Some(id)))));
    }
    let (defaults, key) = (&mut settings.defaults, |name: &str| format!("general.sampling.{name}"));
    (defaults.temperature, defaults.top_p) = (json.find(&key("temp"))?, json.find(&key("top_p"))?);
    (defaults.min_p, defaults.repetition_penalty) =
        (json.find(&key("min_p"))?, json.find(&key("penalty_repeat"))?);
    defaults.top_k = json.find::<i64>(&key("top_k"))?.map(|count| count.max(0) as usize);
    Ok(assets)
}

/// From GGUF's names to the family's. `None` is a tensor that it has no place for.
fn rename(family: &str, name: &str) -> Option<String> {
    let parts: Vec<&str> = name.split('.').collect();
    let (layer, tensor, expert, end) = match parts[..] {
        [tensor, end] => (None, tensor, None, end),
        ["blk", layer, tensor, end] => (Some(layer), tensor, None, end),
        // Older files have a tensor for each expert.
        ["blk", layer, tensor, expert, end] => (Some(layer), tensor, Some(expert), end),
        _ => return None,
    };
    let own = match (family, tensor) {
        (_, "output") => "lm_head",
        ("gpt2", "token_embd") => "wte",
        ("gpt2", "position_embd") => "wpe",
        ("gpt2", "output_norm") => "ln_f",
        ("gpt2", "attn_norm") => "ln_1",
        ("gpt2", "attn_qkv") => "attn.qkv",
        ("gpt2", "attn_output") => "attn.output",
        ("gpt2", "ffn_norm") => "ln_2",
        ("gpt2", "ffn_up") => "mlp.up",
        ("gpt2", "ffn_down") => "mlp.down",
        ("gpt2", _) => return None,
        ("phi3", "ffn_up") => "mlp.gate_up_proj",
        ("gemma2" | "gemma3", "post_attention_norm") => "post_attention_layernorm",
        ("gemma2" | "gemma3", "ffn_norm") => "pre_feedforward_layernorm",
        ("gemma2" | "gemma3", "post_ffw_norm") => "post_feedforward_layernorm",
        (_, "token_embd") => "model.embed_tokens",
        (_, "output_norm") => "model.norm",
        (_, "attn_norm") => "input_layernorm",
        (_, "attn_qkv") => "self_attn.qkv_proj",
        (_, "attn_q") => "self_attn.q_proj",
        (_, "attn_k") => "self_attn.k_proj",
        (_, "attn_v") => "self_attn.v_proj",
        (_, "attn_output") => "self_attn.o_proj",
        (_, "attn_q_norm") => "self_attn.q_norm",
        (_, "attn_k_norm") => "self_attn.k_norm",
        (_, "ffn_norm") => "post_attention_layernorm",
        (_, "ffn_gate_inp") => "mlp.gate",
        (_, "ffn_gate" | "ffn_gate_exps") => "mlp.gate_proj",
        (_, "ffn_up" | "ffn_up_exps") => "mlp.up_proj",
        (_, "ffn_gate_up_exps") => "mlp.gate_up_proj",
        (_, "ffn_down" | "ffn_down_exps") => "mlp.down_proj",
        _ => return None,
    };
    let own = match expert {
        Some(expert) => own.replace("mlp.", &format!("mlp.experts.{expert}.")) + "." + end,
        None if tensor.ends_with("_exps") => {
            Some(own.replace("mlp.", "mlp.experts.")).filter(|_| end == "weight")?
        }
        None => format!("{own}.{end}"),
    };
    let layers = if family == "gpt2" { "h" } else { "model.layers" };
    Some(layer.map_or(own.clone(), |layer| format!("{layers}.{layer}.{own}")))
}
