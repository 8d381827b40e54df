//! GLM-4.5 and its successors: attention that rotates a part of each head, and DeepSeek's experts.

use serde_json::json;
use zmlc_compiler::{ArtifactBuilder, Result, prelude::*};

use super::deepseek;
use crate::{
    Folder, ModelOptions,
    blocks::{Checkpoint, Config, SelfAttention},
};

pub(crate) fn add(
    builder: &mut ArtifactBuilder,
    files: &Folder,
    options: &ModelOptions,
) -> Result<()> {
    let json = files.config()?.without(&["mlp_bias"]);
    json.expect_architecture(&["ForCausalLM"])?;
    let defaults = json!({ "rms_norm_eps": 1e-5, "max_position_embeddings": 131072, "num_key_value_heads": 8, "partial_rotary_factor": 0.5 });
    let mut config = Config::read(&json, defaults)?;
    config.optional.retain(|it| *it != "o_proj.bias");
    if json.or("use_qk_norm", false)? {
        config.normalize_heads();
    }
    let experts = json!({ "n_routed_experts": 128, "n_group": 1, "topk_group": 1, "routed_scaling_factor": 1, "first_k_dense_replace": 1 });
    deepseek::route(&json.with_defaults(&experts), &mut config)?;
    Checkpoint::read(files, &config, options)?.add_stack(builder, config, SelfAttention::load)
}
