//! A language model from a GGUF file alone.

mod config;
mod names;
mod tokenizer;

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};
use zmlc_compiler::{ArtifactBuilder, FromWeights, Result, Weights};

use self::config::Family;
use crate::{
    Json, ModelOptions, TextAssets,
    blocks::{Checkpoint, SelfAttention},
    decoders::{deepseek, gemma, gemma4, gpt_oss, gpt2, lfm2, qwen3_5},
    options::not_for,
};

/// The tensors that hold a factor for each rotary frequency, and what [`Header`] calls them.
const ROPE_FACTORS: [(&str, &str); 3] = [
    ("rope_freqs.weight", ""),
    ("rope_factors_short.weight", "short"),
    ("rope_factors_long.weight", "long"),
];

/// Tokens that end a turn in the usual chat formats. A file often lists only the one that ends a text.
const END_OF_TURN: [&str; 11] = [
    "<|eot_id|>",
    "<|eom_id|>",
    "<|end_of_text|>",
    "<|im_end|>",
    "<|endoftext|>",
    "<end_of_turn>",
    "<|end|>",
    "<turn|>",
    "<|return|>",
    "<|call|>",
    "<|observation|>",
];

/// What a file says of its model's structure.
#[derive(Serialize, Deserialize)]
pub(crate) struct Header {
    /// Without the tokenizer's.
    metadata: Map<String, Value>,
    rope_factors: BTreeMap<String, Vec<f64>>,
    tied: bool,
    /// Whether its routers have a bias for choosing, which older files tell only so.
    #[serde(default)]
    has_correction: bool,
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
        let checkpoint = Checkpoint { weights, text: text.clone(), options };
        match Family::new(self, origin)? {
            Family::Llama(config) => checkpoint.add_stack(builder, config, SelfAttention::load),
            Family::GptOss(config) => {
                checkpoint.add_stack(builder, config, gpt_oss::Attention::load)
            }
            Family::Lfm2(config) => checkpoint.add_stack(builder, config, lfm2::Operator::load),
            Family::DeepSeek(config, still) => {
                deepseek::add_parts(builder, checkpoint, config, still)
            }
            Family::Qwen3_5(config, rule) => qwen3_5::add_parts(builder, checkpoint, config, rule),
            Family::Gemma(config, cap) => gemma::add_parts(builder, checkpoint, config, cap),
            Family::Gemma4(settings) => gemma4::add_parts(builder, checkpoint, settings),
            Family::Gpt2(config) => {
                gpt2::add_parts(builder, config, checkpoint.weights, text, options)
            }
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
        has_correction: weights.iter().any(|it| it.0.ends_with("exp_probs_b.bias")),
    };
    // Another architecture is a better cause to name than its tokenizer.
    Family::new(&header, &json.origin)?;
    let family: String = json.get("general.architecture")?;
    let renamed = names::renamed(weights, &family, config::layers(&json, &family)?)?;
    header.add(builder, (renamed, &json.origin), &assets(&json)?, options).map(|()| header)
}

fn assets(json: &Json) -> Result<TextAssets> {
    let tokens: Vec<String> = json.get("tokenizer.ggml.tokens")?;
    let id = |role: &str| json.find::<u32>(&format!("tokenizer.ggml.{role}_token_id"));
    let text =
        |id: Option<u32>| id.and_then(|id| tokens.get(id as usize)).cloned().unwrap_or_default();
    // With channels, that token ends only one message of a turn.
    let has_channels = tokens.iter().any(|it| it == "<|channel|>");
    let turn_ends = (0..)
        .zip(&tokens)
        .filter(|(_, token)| {
            END_OF_TURN.contains(&token.as_str()) && !(has_channels && *token == "<|end|>")
        })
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
