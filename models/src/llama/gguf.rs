//! A Llama-family model from a GGUF file alone.

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};
use zmlc_compiler::{
    ArtifactBuilder, Result, Weights,
    nn::{Rope, RopeLayout, RopeScaling},
};

use super::{Config, add_parts, config::MAX_LAYERS, gguf_tokenizer};
use crate::{
    ModelOptions, TextAssets,
    json::Json,
    recipe::{Recipe, Settings},
};

/// Llama 3's scaling, as one factor for each frequency.
const ROPE_FACTORS: &str = "rope_freqs.weight";

/// Tokens that end a turn in the usual chat formats. A file often lists only the one that ends a text.
const END_OF_TURN: [&str; 5] =
    ["<|eot_id|>", "<|eom_id|>", "<|end_of_text|>", "<|im_end|>", "<|endoftext|>"];

/// What a file says of its model's structure.
#[derive(Serialize, Deserialize)]
pub(crate) struct Header {
    /// Without the tokenizer's.
    metadata: Map<String, Value>,
    rope_factors: Option<Vec<f32>>,
    tied: bool,
}

impl Header {
    /// `weights` have transformers' names.
    pub fn add(
        self,
        builder: &mut ArtifactBuilder,
        (weights, origin): (&Weights, &str),
        text: &TextAssets,
        options: &ModelOptions,
    ) -> Result<()> {
        add_parts(builder, &config(&self, origin)?, weights, text, options)?;
        Recipe { settings: Settings::Gguf(self), shapes: options.shapes() }.add_to(builder);
        Ok(())
    }
}

pub(crate) fn add_gguf(
    builder: &mut ArtifactBuilder,
    weights: &Weights,
    options: &ModelOptions,
) -> Result<()> {
    let json = Json { origin: weights.origin().to_owned(), fields: weights.metadata().clone() };
    let metadata = json.fields.iter().filter(|(key, _)| !key.starts_with("tokenizer."));
    let factors = weights.contains(ROPE_FACTORS).then(|| weights.read(ROPE_FACTORS)).transpose()?;
    let header = Header {
        metadata: metadata.map(|(key, value)| (key.clone(), value.clone())).collect(),
        rope_factors: factors.map(|all| all.scalars().map(|each| each.to_f64() as f32).collect()),
        tied: !weights.contains("output.weight"),
    };
    // Another architecture is a better cause to name than its tokenizer.
    config(&header, &json.origin)?;
    let tokens: Vec<String> = json.get("tokenizer.ggml.tokens")?;
    let id = |role: &str| json.find::<u32>(&format!("tokenizer.ggml.{role}_token_id"));
    let text =
        |id: Option<u32>| id.and_then(|id| tokens.get(id as usize)).cloned().unwrap_or_default();
    let turn_ends = (0..)
        .zip(&tokens)
        .filter(|(_, token)| END_OF_TURN.contains(&token.as_str()))
        .map(|(id, _)| id);
    let mut assets = TextAssets::new(gguf_tokenizer::build(&json, &tokens)?.to_string());
    let settings = &mut assets.settings;
    settings
        .stop_ids
        .extend([id("eos")?, id("eot")?, id("eom")?].into_iter().flatten().chain(turn_ends));
    settings.chat_template = json.find("tokenizer.chat_template")?;
    (settings.bos_token, settings.eos_token) = (text(id("bos")?), text(id("eos")?));
    let renamed = weights.renamed(|name| (name != ROPE_FACTORS).then(|| rename(name)))?;
    header.add(builder, (&renamed, &json.origin), &assets, options)
}

fn config(header: &Header, origin: &str) -> Result<Config> {
    let json = Json { origin: origin.to_owned(), fields: header.metadata.clone() };
    let family: String = json.get("general.architecture")?;
    // The converter reorders Llama's rows so that each rotary pair is adjacent, and leaves Qwen's.
    let layout = match family.as_str() {
        "llama" => RopeLayout::Interleaved,
        "qwen2" | "qwen3" => RopeLayout::Halves,
        _ => return Err(json.unsupported("general.architecture", "llama, qwen2 and qwen3")),
    };
    let key = |name: &str| format!("{family}.{name}");
    json.expect(&key("expert_count"), 0)?;
    json.expect(&key("attention.causal"), true)?;
    json.expect(&key("rope.scaling.attn_factor"), 1)?;
    json.forbid(&key("pooling_type"))?;
    if json.or("split.count", 1)? > 1 {
        return Err(json.unsupported(
            "split.count",
            "single files; join the parts with llama-gguf-split --merge",
        ));
    }
    let (layers, heads) =
        (json.size(&key("block_count"), None)?, json.size(&key("attention.head_count"), None)?);
    if layers > MAX_LAYERS {
        return Err(json.unsupported(&key("block_count"), &format!("up to {MAX_LAYERS}")));
    }
    let head_dim = json.size(
        &key("attention.key_length"),
        Some(json.size(&key("embedding_length"), None)? / heads),
    )?;

    let factor = match json.or(&key("rope.scaling.type"), "linear".to_owned())?.as_str() {
        "none" => 1.0,
        "linear" => {
            Some(json.or(&key("rope.scaling.factor"), json.or(&key("rope.scale_linear"), 1.0)?)?)
                .filter(|&factor| factor != 0.0)
                .unwrap_or(1.0)
        }
        _ => return Err(json.unsupported(&key("rope.scaling.type"), "none and linear")),
    };
    let scaling = header.rope_factors.as_ref().map_or(RopeScaling::Linear(factor), |factors| {
        RopeScaling::PerFrequency(factors.iter().map(|&each| f64::from(each) * factor).collect())
    });
    let rope =
        Rope::new(json.or(&key("rope.freq_base"), 10_000.0)?).layout(layout).scaling(scaling);
    Ok(Config {
        heads,
        kv_heads: json.size(&key("attention.head_count_kv"), Some(heads))?,
        head_dim,
        windows: vec![
            json.find(&key("attention.sliding_window"))?.filter(|&window| window > 0);
            layers
        ],
        eps: json.get(&key("attention.layer_norm_rms_epsilon"))?,
        rope: rope.partial(json.size(&key("rope.dimension_count"), Some(head_dim))?),
        tied: header.tied,
        max_context: json.size(&key("context_length"), None)?,
    })
}

/// From GGUF's names to transformers'.
fn rename(name: &str) -> String {
    let segment = |part| match part {
        "token_embd" => "model.embed_tokens",
        "output_norm" => "model.norm",
        "output" => "lm_head",
        "blk" => "model.layers",
        "attn_norm" => "input_layernorm",
        "attn_q" => "self_attn.q_proj",
        "attn_k" => "self_attn.k_proj",
        "attn_v" => "self_attn.v_proj",
        "attn_output" => "self_attn.o_proj",
        "attn_q_norm" => "self_attn.q_norm",
        "attn_k_norm" => "self_attn.k_norm",
        "ffn_norm" => "post_attention_layernorm",
        "ffn_gate" => "mlp.gate_proj",
        "ffn_up" => "mlp.up_proj",
        "ffn_down" => "mlp.down_proj",
        other => other,
    };
    name.split('.').map(segment).collect::<Vec<_>>().join(".")
}
