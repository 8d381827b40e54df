use zmlc_compiler::{
    Result,
    nn::{Rope, RopeScaling},
};

use crate::{folder::Folder, json::Json};

/// What the weights of a Llama-family model do not say.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct Config {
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
}

/// More than any real model has, and few enough to allocate for.
pub(super) const MAX_LAYERS: usize = 4096;

impl Config {
    /// Reads the `config.json` of a model folder or of `hf://org/name`.
    pub fn open(source: impl AsRef<std::path::Path>) -> Result<Config> {
        Config::new(&Json::required(&Folder::open(source)?, "config.json")?)
    }

    pub(super) fn new(json: &Json) -> Result<Config> {
        json.expect_architecture(&["ForCausalLM"])?;
        json.expect("hidden_act", "silu")?;
        json.expect("partial_rotary_factor", 1)?;
        json.expect("rope_interleaved", false)?;
        let family: String = json.get("model_type")?;
        let heads = json.size("num_attention_heads", None)?;
        let head_dim =
            if family == "qwen3" { 128 } else { json.size("hidden_size", None)? / heads };
        Ok(Config {
            heads,
            kv_heads: json.size("num_key_value_heads", Some(heads))?,
            head_dim: json.size("head_dim", Some(head_dim))?,
            windows: windows(json, &family)?,
            eps: json.or("rms_norm_eps", 1e-6)?,
            rope: rope(json)?,
            tied: json.or("tie_word_embeddings", false)?,
            max_context: json.size("max_position_embeddings", Some(2048))?,
        })
    }
}

fn windows(json: &Json, family: &str) -> Result<Vec<Option<usize>>> {
    let layers = json.size("num_hidden_layers", None)?;
    if layers > MAX_LAYERS {
        return Err(json.unsupported("num_hidden_layers", &format!("up to {MAX_LAYERS}")));
    }
    // Here an absent key means transformers' default, and `null` means no window.
    let window = match json.fields.contains_key("sliding_window") {
        true => {
            json.value("sliding_window").map(|_| json.size("sliding_window", None)).transpose()?
        }
        false => Some(4096),
    };
    if family == "mistral" {
        return Ok(vec![window; layers]);
    } else if family == "llama" || !json.or("use_sliding_window", false)? {
        return Ok(vec![None; layers]);
    }
    let (first, kinds) =
        (json.or("max_window_layers", 28)?, json.find::<Vec<String>>("layer_types")?);
    let window_of =
        |layer: usize| match kinds.as_ref().map(|kinds| kinds.get(layer).map(String::as_str)) {
            None => Ok(window.filter(|_| layer >= first)),
            Some(Some("sliding_attention")) => Ok(window),
            Some(Some("full_attention")) => Ok(None),
            Some(_) => Err(json
                .unsupported("layer_types", "full_attention or sliding_attention, for each layer")),
        };
    (0..layers).map(window_of).collect()
}

/// transformers 5 moved `rope_theta` and `rope_scaling` into `rope_parameters`.
fn rope(json: &Json) -> Result<Rope> {
    let (old, new) = (json.object("rope_scaling")?, json.object("rope_parameters")?);
    let base = new.or("rope_theta", old.or("rope_theta", json.or("rope_theta", 10_000.0)?)?)?;
    let rope = if old.fields.is_empty() { new } else { old };
    rope.expect("partial_rotary_factor", 1)?;
    if let Some((nested, _)) = rope.fields.iter().find(|(_, value)| value.is_object()) {
        return Err(rope.unsupported(nested, "one rotary embedding for all layers"));
    }
    let key = if rope.value("rope_type").is_some() { "rope_type" } else { "type" };
    let scaling = match rope.or(key, "default".to_owned())?.as_str() {
        "default" => RopeScaling::None,
        "linear" => RopeScaling::Linear(rope.get("factor")?),
        "llama3" => RopeScaling::Llama3 {
            factor: rope.get("factor")?,
            low_freq_factor: rope.get("low_freq_factor")?,
            high_freq_factor: rope.get("high_freq_factor")?,
            original_context: rope.get("original_max_position_embeddings")?,
        },
        _ => return Err(rope.unsupported(key, "default, linear and llama3")),
    };
    Ok(Rope::new(base).scaling(scaling))
}
