//! Llama 2 and 3, SmolLM2, Mistral, Mixtral, Phi-3, Qwen2, Qwen3 and Qwen3-MoE.

use serde_json::json;
use zmlc_compiler::{ArtifactBuilder, Result, nn::Routing, prelude::*};

use super::encoding;
use crate::{
    Folder, Json, ModelOptions,
    blocks::{Checkpoint, Config, SelfAttention},
};

/// Reads that of one of these families.
pub(crate) fn config(json: &Json, family: &str) -> Result<Config> {
    let (eps, base, longest) = match family {
        "llama" => (1e-6, 1e4, 2048),
        "mixtral" => (1e-5, 1e6, 1 << 17),
        "phi3" => (1e-5, 1e4, 4096),
        "mistral" | "ministral" => (1e-6, 1e4, 1 << 17),
        _ => (1e-6, 1e4, 1 << 15),
    };
    let (is_on, first) = (json.or("use_sliding_window", false)?, json.or("max_window_layers", 28)?);
    let slides = |layer| match family {
        "llama" => false,
        "qwen2" | "qwen3" => is_on && layer >= first,
        "qwen3_moe" => is_on,
        _ => true,
    };
    let kinds = (0..json.layers("num_hidden_layers", None)?)
        .map(|it| if slides(it) { "sliding_attention" } else { "full_attention" });
    let mut defaults = json!({
        "rms_norm_eps": eps, "rope_theta": base, "max_position_embeddings": longest, "layer_types": Vec::from_iter(kinds),
        "sliding_window": (!["llama", "mixtral", "phi3"].contains(&family)).then_some(4096),
        "head_dim": (family == "qwen3").then_some(128),
    });
    if family == "phi3" {
        defaults["partial_rotary_factor"] = 1.into();
    }
    let mut config = Config::read(
        &json.without(match family {
            "llama" => &[],
            "qwen3" | "qwen3_moe" => &["mlp_bias"],
            _ => &["mlp_bias", "attention_bias"],
        }),
        defaults,
    )?;
    let chosen = |usual| json.size("num_experts_per_tok", Some(usual)).map(Routing::new);
    let routing = match family {
        "mixtral" => Some(chosen(2)?.normalized(true)),
        "qwen3_moe" => Some(chosen(8)?.normalized(json.or("norm_topk_prob", false)?)),
        _ => None,
    };
    config.each(|_, layer| layer.routing = routing);
    match family {
        "phi3" => config.rereads = true,
        "qwen2" => config.optional.extend(["q_proj.bias", "k_proj.bias", "v_proj.bias"]),
        "qwen3" | "qwen3_moe" => config.normalize_heads(),
        _ => {}
    }
    Ok(config)
}

pub(crate) fn add(
    builder: &mut ArtifactBuilder,
    files: &Folder,
    options: &ModelOptions,
) -> Result<()> {
    let json = files.config()?;
    let family: String = json.get("model_type")?;
    // Qwen3 is also published to embed and to rerank.
    if family == "qwen3"
        && let Some(task) = encoding::Task::of(files, options)?
    {
        return task.add(builder, (files, options), config(&json, &family)?);
    }
    json.expect_architecture(&["ForCausalLM"])?;
    let config = config(&json, &family)?;
    Checkpoint::read(files, &config, options)?.add_stack(builder, config, SelfAttention::load)
}
