//! From a GGUF file's keys to a family's config.

use serde_json::Value;
use zmlc_compiler::{
    Error, Result,
    nn::{Rope, RopeLayout, RopeScaling},
    prelude::Tensor,
};

use super::Header;
use crate::{
    Json,
    decoders::{gemma, gpt2, llama},
};

const ARCHITECTURES: [&str; 8] =
    ["llama", "qwen2", "qwen3", "qwen3moe", "phi3", "gemma2", "gemma3", "gpt2"];

pub(super) enum Config {
    Llama(llama::Config),
    Gemma(gemma::Config),
    Gpt2(gpt2::Config),
}

impl Config {
    pub fn new(header: &Header, origin: &str) -> Result<Config> {
        let json = &Json { origin: origin.to_owned(), fields: header.metadata.clone() };
        let family: String = json.get("general.architecture")?;
        json.expect("general.type", "model")?;
        if !ARCHITECTURES.contains(&family.as_str()) {
            let refusal = json.unsupported("general.architecture", &ARCHITECTURES.join(", "));
            return Err(Error::Invalid(format!("{refusal}\n  {}", crate::files::ONNX_ROUTE)));
        } else if json.or("split.count", 1)? > 1 {
            return Err(json.unsupported(
                "split.count",
                "single files; join the parts with llama-gguf-split --merge",
            ));
        }
        let key = |name: &str| format!("{family}.{name}");
        json.expect(&key("attention.causal"), true)?;
        json.expect(&key("expert_shared_count"), 0)?;
        json.forbid(&key("pooling_type"))?;
        let (layers, heads) = (
            json.layers(&key("block_count"), None)?,
            json.size(&key("attention.head_count"), None)?,
        );
        if family == "gpt2" {
            let (eps, tied) = (json.get(&key("attention.layer_norm_epsilon"))?, header.tied);
            return Ok(Config::Gpt2(gpt2::Config {
                layers,
                heads,
                eps,
                activation: Tensor::gelu_tanh,
                scaled: [true, false],
                tied,
            }));
        }

        let width = json.size(&key("embedding_length"), None)?;
        let head_dim = json.size(&key("attention.key_length"), Some(width / heads))?;
        let (rope, max_context) = rope(json, &family, header)?;
        // The converter reorders Llama's rows so that each rotary pair is adjacent, and leaves the others'.
        let layout = if family == "llama" { RopeLayout::Interleaved } else { RopeLayout::Halves };
        let window = json.find(&key("attention.sliding_window"))?.filter(|&window| window > 0);
        let mut base = llama::Config {
            heads,
            kv_heads: json.size(&key("attention.head_count_kv"), Some(heads))?,
            head_dim,
            windows: vec![window; layers],
            eps: json.get(&key("attention.layer_norm_rms_epsilon"))?,
            rope: rope
                .layout(layout)
                .partial(json.size(&key("rope.dimension_count"), Some(head_dim))?),
            tied: header.tied,
            max_context,
            activation: Tensor::silu,
            // The converter has added Gemma's 1.
            norm_offset: 0.0,
            rereads: family == "phi3",
            routing: (
                json.or(&key("expert_used_count"), 0)?,
                json.or(&key("expert_weights_norm"), true)?,
            ),
        };
        if !family.starts_with("gemma") {
            return Ok(Config::Llama(base));
        }

        let is_second = family == "gemma2";
        let pattern = key("attention.sliding_window_pattern");
        let slides: Vec<bool> = match json.value(&pattern) {
            Some(Value::Array(_)) => json.get(&pattern)?,
            _ => {
                let period = json.size(&pattern, Some(if is_second { 2 } else { 6 }))?;
                (1..=layers).map(|number| number % period != 0).collect()
            }
        };
        let window = window.or(is_second.then_some(4096));
        base.windows =
            (0..layers).map(|layer| window.filter(|_| slides.get(layer) == Some(&true))).collect();
        base.activation = Tensor::gelu_tanh;
        // A file does not state this. The models of 27B, which are known by their depth, have their own.
        let is_largest = layers == if is_second { 46 } else { 62 };
        let cap = |name, default: f64| {
            Ok::<_, Error>(
                json.find(&key(name))?.or(is_second.then_some(default)).filter(|&it| it > 0.0),
            )
        };
        Ok(Config::Gemma(gemma::Config {
            local_rope: if is_second {
                base.rope.clone()
            } else {
                Rope::new(json.or(&key("rope.freq_base_swa"), 1e4)?)
            },
            query_scalar: if is_largest { width / heads } else { head_dim } as f64,
            caps: [cap("attn_logit_softcapping", 50.0)?, cap("final_logit_softcapping", 30.0)?],
            base,
        }))
    }
}

/// Also gives the longest context.
fn rope(json: &Json, family: &str, header: &Header) -> Result<(Rope, usize)> {
    let key = |name: &str| format!("{family}.rope.{name}");
    json.expect(&key("scaling.yarn_ext_factor"), 1)?;
    json.forbid(&key("scaling.yarn_log_multiplier"))?;
    let factor: f64 = json.or(&key("scaling.factor"), json.or(&key("scale_linear"), 1.0)?)?;
    let (kind, factor) = match json.or(&key("scaling.type"), "linear".to_owned())?.as_str() {
        _ if header.rope_factors.contains_key("short") => ("longrope", None),
        "none" => ("linear", Some(1.0)),
        "linear" => ("linear", Some(if factor == 0.0 { 1.0 } else { factor })),
        "yarn" => ("yarn", Some(factor)),
        _ => return Err(json.unsupported(&key("scaling.type"), "none, linear, yarn and longrope")),
    };
    if kind != "longrope" {
        json.expect(&key("scaling.attn_factor"), 1)?;
    }
    let given = |name: &str| json.value(&key(name));
    let parameters = serde_json::json!({
        "rope_type": kind,
        "rope_theta": json.or(&key("freq_base"), 1e4)?,
        "factor": factor,
        "original_max_position_embeddings": json.find::<usize>(&key("scaling.original_context_length"))?.filter(|&it| it > 0),
        "attention_factor": given(if kind == "yarn" { "scaling.yarn_attn_factor" } else { "scaling.attn_factor" }),
        "beta_fast": given("scaling.yarn_beta_fast"),
        "beta_slow": given("scaling.yarn_beta_slow"),
        "truncate": given("scaling.yarn_truncate"),
        "short_factor": header.rope_factors.get("short"),
        "long_factor": header.rope_factors.get("long"),
    });
    let parameters = Json {
        origin: json.origin.clone(),
        fields: parameters.as_object().cloned().unwrap_or_default(),
    };
    let (rope, longest) =
        llama::rope::read(&parameters, json.size(&format!("{family}.context_length"), None)?)?;
    // Llama 3's scaling comes as one factor for each frequency.
    Ok(match header.rope_factors.get("") {
        Some(each) => (
            rope.scaling(RopeScaling::PerFrequency(
                each.iter().map(|it| it * factor.unwrap_or(1.0)).collect(),
            )),
            longest,
        ),
        None => (rope, longest),
    })
}
