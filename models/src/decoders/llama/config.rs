use zmlc_compiler::{Result, nn::Rope, prelude::Tensor};

use super::rope;
use crate::{CacheSpec, Json, blocks::activation};

/// What the weights of a Llama-family model do not say.
#[derive(Debug, Clone)]
pub(crate) struct Config {
    /// The number of query heads.
    pub heads: usize,
    /// The number of key and value heads.
    pub kv_heads: usize,
    /// The features of one head.
    pub head_dim: usize,
    /// For each layer, how far back it sees, if that is limited.
    pub windows: Vec<Option<usize>>,
    /// The norms' epsilon.
    pub eps: f64,
    /// The position embedding.
    pub rope: Rope,
    /// Whether the output layer is the embedding.
    pub tied: bool,
    /// The longest context that the model was trained for.
    pub max_context: usize,
    pub activation: fn(Tensor) -> Tensor,
    /// What the norms add to their weights.
    pub norm_offset: f64,
    /// Whether a text is read again when it outgrows a LongRoPE's original context, as transformers does for Phi-3 alone.
    pub rereads: bool,
    /// In a mixture of experts, how many a token chooses, and whether their weights are scaled to add up to 1.
    pub routing: (usize, bool),
}

impl Config {
    pub fn caches(&self) -> Vec<CacheSpec> {
        let of = |window: &Option<usize>| match *window {
            Some(tokens) => CacheSpec::window(self.kv_heads, self.head_dim, tokens),
            None => CacheSpec::attention(self.kv_heads, self.head_dim),
        };
        self.windows.iter().map(of).collect()
    }

    pub(super) fn new(json: &Json) -> Result<Config> {
        json.expect_architecture(&["ForCausalLM"])?;
        json.expect("rope_interleaved", false)?;
        let family: String = json.get("model_type")?;
        let (eps, base, longest) = match family.as_str() {
            "llama" => (1e-6, 1e4, 2048),
            "mixtral" => (1e-5, 1e6, 1 << 17),
            "phi3" => (1e-5, 1e4, 4096),
            "mistral" | "ministral" => (1e-6, 1e4, 1 << 17),
            _ => (1e-6, 1e4, 1 << 15),
        };
        let heads = json.size("num_attention_heads", None)?;
        let head_dim =
            if family == "qwen3" { 128 } else { json.size("hidden_size", None)? / heads };
        let head_dim = json.size("head_dim", Some(head_dim))?;

        let rotation = rope::parameters(json, base)?;
        let longest = json.size("max_position_embeddings", Some(longest))?;
        let (mut rope, max_context) = rope::read(&rotation, longest)?;
        let key = "partial_rotary_factor";
        if family == "phi3" {
            rope = rope.partial((head_dim as f64 * rotation.or(key, json.or(key, 1.0)?)?) as usize);
        } else {
            json.expect(key, 1).and(rotation.expect(key, 1))?;
        }
        let chosen =
            json.size("num_experts_per_tok", Some(if family == "mixtral" { 2 } else { 8 }));
        Ok(Config {
            heads,
            kv_heads: json.size("num_key_value_heads", Some(heads))?,
            head_dim,
            windows: usual_windows(json, &family)?,
            eps: json.or("rms_norm_eps", eps)?,
            rope,
            tied: json.or("tie_word_embeddings", false)?,
            max_context,
            activation: activation(json, "hidden_act", "silu")?,
            norm_offset: 0.0,
            rereads: family == "phi3",
            routing: match family.as_str() {
                "mixtral" => (chosen?, true),
                "qwen3_moe" => (chosen?, json.or("norm_topk_prob", false)?),
                _ => (0, false),
            },
        })
    }
}

fn usual_windows(json: &Json, family: &str) -> Result<Vec<Option<usize>>> {
    let (is_on, first) = (json.or("use_sliding_window", false)?, json.or("max_window_layers", 28)?);
    let default = (!["llama", "mixtral", "phi3"].contains(&family)).then_some(4096);
    windows(json, default, |layer| match family {
        "llama" => false,
        "qwen2" | "qwen3" => is_on && layer >= first,
        "qwen3_moe" => is_on,
        _ => true,
    })
}

/// Each layer's window. `slides` says which have one, unless `layer_types` does.
pub(crate) fn windows(
    json: &Json,
    default: Option<usize>,
    slides: impl Fn(usize) -> bool,
) -> Result<Vec<Option<usize>>> {
    // Here an absent key means transformers' default, and `null` means no window.
    let window = match json.fields.get("sliding_window") {
        Some(size) if size.is_null() || *size == 0 => None,
        Some(_) => Some(json.size("sliding_window", None)?),
        None => default,
    };
    let kinds = json.find::<Vec<String>>("layer_types")?;
    let window_of =
        |layer: usize| match kinds.as_ref().map(|kinds| kinds.get(layer).map(String::as_str)) {
            None => Ok(window.filter(|_| slides(layer))),
            Some(Some("sliding_attention")) => json.size("sliding_window", window).map(Some),
            Some(Some("full_attention")) => Ok(None),
            Some(_) => Err(json
                .unsupported("layer_types", "full_attention or sliding_attention, for each layer")),
        };
    (0..json.layers("num_hidden_layers", None)?).map(window_of).collect()
}
