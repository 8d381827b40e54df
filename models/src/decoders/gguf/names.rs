//! From GGUF's names for tensors to the families'.

use zmlc_compiler::{
    Error, Result,
    prelude::*,
    runtime::{shapes::Escaped, weights::Storage},
};

use crate::blocks::unfuse;

/// Of the layers before `layers`, and without those that the header holds.
pub(super) fn renamed(weights: &Weights, family: &str, layers: usize) -> Result<Weights> {
    let mut unknown = None;
    let renamed = weights.renamed(|name| {
        let is_past = name
            .split('.')
            .nth(1)
            .and_then(|it| it.parse().ok())
            .is_some_and(|at: usize| at >= layers);
        let is_used = !is_past && !super::ROPE_FACTORS.iter().any(|it| it.0 == name);
        is_used
            .then(|| rename(family, name).or_else(|| unknown.replace(name.to_owned()).and(None)))?
    })?;
    if let Some(name) = unknown {
        return Err(Error::Invalid(format!(
            "{} has a tensor `{}`, which is no part of zmlc's {family}",
            weights.origin(),
            Escaped(&name)
        )));
    }
    if family.starts_with("qwen35") { as_qwen3_5(renamed) } else { Ok(renamed) }
}

/// Undoes what the converter does to a gated delta network and to a shared expert's gate.
fn as_qwen3_5(weights: Weights) -> Result<Weights> {
    let mut made = Vec::new();
    for (name, shape) in weights.iter() {
        if name.ends_with(".A_log") {
            let kind = (&[shape.len()][..], Storage::Dense(DType::F32), "logarithm");
            let logarithms = |arrays: &[Array]| {
                Array::from_scalars(
                    shape![arrays[0].shape().len(); f32],
                    arrays[0].scalars().map(|it| (-it.to_f64()).ln()),
                )
                .map_err(|it| it.to_string())
            };
            made.push((
                name,
                weights.lazy(name)?.stored_as(kind.1)?.computed(&[], kind, logarithms)?,
            ));
        } else if name.ends_with("shared_expert_gate.weight") {
            made.push((name, weights.lazy(name)?.reshaped(&[1, shape.len()])?));
        }
    }
    let gate = weights
        .iter()
        .find(|it| it.0.ends_with("self_attn.out_proj.weight"))
        .map(|it| it.1.dim(-1))
        .transpose()?;
    let weights =
        unfuse(weights.with(made), "in_proj_qkvz", &[("in_proj_qkv", None), ("in_proj_z", gate)])?;
    unfuse(weights, "in_proj_ba", &[("in_proj_b", None), ("in_proj_a", None)])
}

/// The tensors that are no layer's `weight` or `bias` under the family's name.
fn whole_name(family: &str, name: &str) -> Option<&'static str> {
    Some(match (family, name) {
        ("gpt-oss", "attn_sinks.weight") => "self_attn.sinks",
        ("deepseek2", "attn_k_b.weight") => "self_attn.k_b_proj",
        ("deepseek2", "attn_v_b.weight") => "self_attn.v_b_proj",
        ("deepseek2" | "glm4moe", "exp_probs_b.bias") => "mlp.gate.e_score_correction_bias",
        ("qwen35" | "qwen35moe", "ssm_a") => "self_attn.A_log",
        ("qwen35" | "qwen35moe", "ssm_dt.bias") => "self_attn.dt_bias",
        ("gemma4", "layer_output_scale.weight") => "layer_scalar",
        ("gemma4", "ffn_gate_inp.scale") => "router.scale",
        ("gemma4", "ffn_down_exps.scale") => "router.per_expert_scale",
        _ => return None,
    })
}

/// `None` is a tensor that the family has no place for.
fn rename(family: &str, name: &str) -> Option<String> {
    if let ["blk", layer, rest] = Vec::from_iter(name.splitn(3, '.'))[..]
        && let Some(own) = whole_name(family, rest)
    {
        return Some(format!("model.layers.{layer}.{own}"));
    }
    let parts: Vec<&str> = name.split('.').collect();
    let (layer, tensor, expert, end) = match parts[..] {
        [tensor, end] => (None, tensor, None, end),
        ["blk", layer, tensor, end] => (Some(layer), tensor, None, end),
        ["blk", layer, "shortconv", _, end] => {
            (Some(layer), name.split_once(layer)?.1[1..].rsplit_once('.')?.0, None, end)
        }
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
        ("gemma2" | "gemma3" | "gemma4", "ffn_norm") => "pre_feedforward_layernorm",
        ("gemma2" | "gemma3" | "gemma4", "post_ffw_norm") => "post_feedforward_layernorm",
        ("gemma4", "pre_ffw_norm_2") => "pre_feedforward_layernorm_2",
        ("gemma4", "post_ffw_norm_1") => "post_feedforward_layernorm_1",
        ("gemma4", "post_ffw_norm_2") => "post_feedforward_layernorm_2",
        ("gemma4", "ffn_gate_inp") => "router.proj",
        ("gemma4", "per_layer_token_embd") => "model.embed_tokens_per_layer",
        ("gemma4", "per_layer_model_proj") => "model.per_layer_model_projection",
        ("gemma4", "per_layer_proj_norm") => "model.per_layer_projection_norm",
        ("gemma4", "inp_gate") => "per_layer_input_gate",
        ("gemma4", "proj") => "per_layer_projection",
        ("gemma4", "post_norm") => "post_per_layer_input_norm",
        ("lfm2", "token_embd_norm") => "model.norm",
        ("lfm2", "shortconv.conv") => "self_attn.conv",
        ("lfm2", "shortconv.in_proj") => "self_attn.in_proj",
        ("lfm2", "shortconv.out_proj") => "self_attn.o_proj",
        ("qwen35" | "qwen35moe", "attn_qkv") => "self_attn.in_proj_qkv",
        ("qwen35" | "qwen35moe", "attn_gate") => "self_attn.in_proj_z",
        ("qwen35" | "qwen35moe", "attn_qkv_gate") => "self_attn.in_proj_qkvz",
        (_, "ssm_beta") => "self_attn.in_proj_b",
        (_, "ssm_alpha") => "self_attn.in_proj_a",
        (_, "ssm_beta_alpha") => "self_attn.in_proj_ba",
        (_, "ssm_conv1d") => "self_attn.conv1d",
        (_, "ssm_norm") => "self_attn.norm",
        (_, "ssm_out") => "self_attn.out_proj",
        (_, "attn_q_a") => "self_attn.q_a_proj",
        (_, "attn_q_a_norm") => "self_attn.q_a_layernorm",
        (_, "attn_q_b") => "self_attn.q_b_proj",
        (_, "attn_kv_a_mqa") => "self_attn.kv_a_proj_with_mqa",
        (_, "attn_kv_a_norm") => "self_attn.kv_a_layernorm",
        (_, "attn_kv_b") => "self_attn.kv_b_proj",
        (_, "ffn_gate_inp_shexp") => "mlp.shared_expert_gate",
        (_, "ffn_gate_shexp") => "mlp.shared_experts.gate_proj",
        (_, "ffn_up_shexp") => "mlp.shared_experts.up_proj",
        (_, "ffn_down_shexp") => "mlp.shared_experts.down_proj",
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
        (_, "ffn_norm" | "post_attention_norm") => "post_attention_layernorm",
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
            let stack =
                own.replace("mlp.", if family == "gemma4" { "experts." } else { "mlp.experts." });
            match end {
                "weight" => stack,
                "bias" if family == "gpt-oss" => stack + "_bias",
                _ => return None,
            }
        }
        None => format!("{own}.{end}"),
    };
    let layers = if family == "gpt2" { "h" } else { "model.layers" };
    Some(layer.map_or(own.clone(), |layer| format!("{layers}.{layer}.{own}")))
}
