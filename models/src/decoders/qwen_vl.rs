//! Qwen2-VL, Qwen2.5-VL and Qwen3-VL: Qwen's decoders, which rotate an image's tokens by their rows and columns.

use serde_json::json;
use zmlc_compiler::{ArtifactBuilder, Result, prelude::*};

use super::llama;
use crate::{
    Folder, ModelOptions,
    blocks::{Checkpoint, SelfAttention},
    towers,
};

pub(crate) fn add(
    builder: &mut ArtifactBuilder,
    files: &Folder,
    options: &ModelOptions,
) -> Result<()> {
    let whole = files.config()?;
    whole.expect_architecture(&["ForConditionalGeneration"])?;
    let (family, defaults, sections) = match whole.get::<String>("model_type")?.as_str() {
        "qwen3_vl" => {
            ("qwen3", json!({ "rope_theta": 5e5, "max_position_embeddings": 128000 }), [24, 20, 20])
        }
        "qwen3_vl_moe" => (
            "qwen3_moe",
            json!({ "rope_theta": 5e5, "max_position_embeddings": 128000, "norm_topk_prob": true, "num_experts_per_tok": 4 }),
            [24, 20, 20],
        ),
        _ => (
            "qwen2",
            json!({ "rope_theta": 1e6, "rms_norm_eps": 1e-5, "max_window_layers": 80 }),
            [16, 24, 24],
        ),
    };
    let json = whole.language_model()?.without(&["norm_topk_prob"]).with_defaults(&defaults);
    let mut config = llama::config(&json, family)?;
    config.tied |=
        whole.object("text_config")?.or("tie_word_embeddings", false)? && family == "qwen2";
    towers::qwen::rotate_by_grid(&json, &mut config, sections, family != "qwen2")?;
    let mut checkpoint = Checkpoint::seeing(files, (&config, options), |context| {
        towers::qwen::add(builder, (files, options), context)
    })?;

    // Some checkpoints have their experts with a column for each output, which only the sizes tell.
    let (weights, width) = (&checkpoint.weights, json.size("hidden_size", None)?);
    let is_turned = |(name, shape): &(&str, &Shape)| {
        name.ends_with("experts.gate_up_proj") && shape.dim(-1) != Ok(width)
            || name.ends_with("experts.down_proj") && shape.dim(1) != Ok(width)
    };
    let turned = weights
        .iter()
        .filter(is_turned)
        .map(|(name, _)| Ok((name, weights.lazy(name)?.transposed()?)));
    checkpoint.weights = weights.with(turned.collect::<Result<Vec<_>>>()?);
    checkpoint.add_stack(builder, config, SelfAttention::load)
}
