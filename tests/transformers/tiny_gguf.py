"""Writes a tiny decoder as a GGUF file, in the conventions of llama.cpp's converter."""

import json
from collections.abc import Iterator

import gguf
import tokenizers
import torch
from transformers import PreTrainedConfig, PreTrainedModel

ARCHITECTURES = {
    "mixtral": "llama",
    "qwen3_moe": "qwen3moe",
    "gemma3_text": "gemma3",
    "gemma4_text": "gemma4",
    "gpt_oss": "gpt-oss",
    "glm4_moe": "glm4moe",
    "deepseek_v3": "deepseek2",
    "qwen3_5_text": "qwen35",
    "qwen3_5_moe_text": "qwen35moe",
}
# The ends of names that the library's table lacks, and what the format calls those tensors.
OWN_NAMES = {
    "router.scale": "ffn_gate_inp.scale",
    "router.per_expert_scale": "ffn_down_exps.scale",
    "layer_scalar": "layer_output_scale.weight",
    "e_score_correction_bias": "exp_probs_b.bias",
    "sinks": "attn_sinks.weight",
    "dt_bias": "ssm_dt.bias",
}


def in_turns(key: str, value: torch.Tensor, config: PreTrainedConfig) -> torch.Tensor:
    """A gated delta network's tensor, with its heads of values taking those of keys in turn."""
    heads, runs = config.linear_num_value_heads, config.linear_num_key_heads
    axis, is_short = int("out_proj" in key), value.shape[0] == heads
    count = heads if is_short else heads * config.linear_value_head_dim
    before, own = value.split([value.shape[axis] - count, count], axis)
    own = own.unflatten(axis, (runs, heads // runs, -1)).transpose(axis, axis + 1)
    whole = torch.cat([before, own.flatten(axis, axis + 2)], axis)
    return -whole.exp() if key.endswith("A_log") else whole


def tensors(model: PreTrainedModel, family: str) -> Iterator[tuple[str, torch.Tensor]]:
    config = model.config
    for key, value in model.state_dict().items():
        if key == "lm_head.weight" and config.tie_word_embeddings:
            continue
        if family == "gpt2" and ".c_" in key and value.dim() == 2:
            value = value.T
        elif ".linear_attn." in key:
            value = value if "norm" in key else in_turns(key, value, config)
        elif family.startswith(("gemma2", "gemma3", "qwen35")) and key.endswith("norm.weight"):
            value = value + 1
        elif family in ["llama", "smollm3"] and ("q_proj" in key or "k_proj" in key):
            pairs = config.hidden_size // config.num_attention_heads // 2
            value = value.unflatten(0, (-1, 2, pairs)).transpose(1, 2).flatten(0, 2)
        elif family == "gpt-oss" and ".experts." in key:
            value = value.transpose(1, -1)
            if "gate_up" in key:
                value = torch.cat([value[:, ::2], value[:, 1::2]], 1)
        if ".experts." in key:
            key = key.replace("_bias", ".bias") if key.endswith("_bias") else f"{key}.weight"
        if "experts.gate_up_proj" in key and family != "gemma4":
            for part, half in zip(["gate", "up"], value.chunk(2, 1), strict=True):
                yield key.replace("gate_up", part), half
        elif "kv_b_proj" in key:
            sizes = [config.qk_nope_head_dim, config.v_head_dim]
            keys, values = value.unflatten(0, (-1, sum(sizes))).split(sizes, 1)
            yield key.replace("kv_b", "k_b"), keys.mT
            yield key.replace("kv_b", "v_b"), values
        else:
            yield key, value.squeeze() if "conv" in key or "expert_gate" in key else value


def add_layers(out: gguf.GGUFWriter, config: PreTrainedConfig, family: str) -> None:
    """What tells the layers of a hybrid apart, and the sizes of the unusual ones."""
    if family == "lfm2":
        counts = [config.num_key_value_heads * (it != "conv") for it in config.layer_types]
        out.add_head_count_kv(counts)
        out.add_shortconv_l_cache(config.conv_L_cache)
    elif family == "gemma4":
        each = [config.per_layer_config[at] for at in range(config.num_hidden_layers)]
        out.add_head_count_kv([it.num_key_value_heads for it in each])
        out.add_key_length(each[-1].head_dim)
        out.add_key_length_swa(each[0].head_dim)
        out.add_rope_dimension_count(each[-1].head_dim)
        out.add_rope_dimension_count_swa(each[0].head_dim)
        out.add_value_length(each[-1].head_dim)
        out.add_value_length_swa(each[0].head_dim)
        out.add_embedding_length_per_layer_input(config.hidden_size_per_layer_input)
        out.add_shared_kv_layers(config.num_kv_shared_layers)
        turned = torch.arange(each[-1].head_dim // 2) < each[-1].head_dim // 8
        out.add_tensor("rope_freqs.weight", torch.where(turned, 1.0, 1e30).numpy())
    elif family == "deepseek2":
        out.add_head_count_kv(1)
        out.add_key_length(config.kv_lora_rank + config.qk_rope_head_dim)
        out.add_key_length_mla(config.qk_head_dim)
        out.add_rope_dimension_count(config.qk_rope_head_dim)
        out.add_rope_scaling_yarn_log_mul(0.1 * config.rope_parameters.get("mscale_all_dim", 0))
        out.add_value_length(config.kv_lora_rank)
        out.add_value_length_mla(config.v_head_dim)
        out.add_q_lora_rank(config.q_lora_rank)
        out.add_kv_lora_rank(config.kv_lora_rank)
        out.add_expert_gating_func(gguf.ExpertGatingFuncType.SIGMOID)
    else:
        out.add_head_count_kv(config.num_key_value_heads)
    if family not in ["gemma4", "deepseek2"] and getattr(config, "head_dim", None):
        out.add_key_length(config.head_dim)
        out.add_value_length(config.head_dim)
    if family in ["qwen35", "qwen35moe", "glm4moe"]:
        share = config.rope_parameters["partial_rotary_factor"]
        out.add_rope_dimension_count(int(config.head_dim * share))
    if family.startswith("qwen35"):
        out.add_full_attention_interval(config.layer_types.index("full_attention") + 1)
        out.add_rope_dimension_sections([11, 11, 10, 0])
        out.add_ssm_conv_kernel(config.linear_conv_kernel_dim)
        out.add_ssm_state_size(config.linear_key_head_dim)
        out.add_ssm_group_count(config.linear_num_key_heads)
        out.add_ssm_time_step_rank(config.linear_num_value_heads)
        out.add_ssm_inner_size(config.linear_num_value_heads * config.linear_value_head_dim)


def add_rope(out: gguf.GGUFWriter, model: PreTrainedModel) -> None:
    config = model.config
    rope = config.rope_parameters.get("full_attention", config.rope_parameters)
    out.add_rope_freq_base(rope["rope_theta"])
    if "sliding_attention" in config.rope_parameters:
        out.add_rope_freq_base_swa(config.rope_parameters["sliding_attention"]["rope_theta"])
        out.add_sliding_window_pattern([it == "sliding_attention" for it in config.layer_types])
    if "original_max_position_embeddings" in rope:
        out.add_rope_scaling_orig_ctx_len(rope["original_max_position_embeddings"])
    if rope["rope_type"] in ["linear", "yarn"]:
        out.add_rope_scaling_type(gguf.RopeScalingType(rope["rope_type"]))
        out.add_rope_scaling_factor(rope["factor"])
    elif rope["rope_type"] == "longrope":
        out.add_rope_dimension_count(2 * len(rope["short_factor"]))
        out.add_rope_scaling_attn_factors(model.model.rotary_emb.attention_scaling)
        for kind in ["short", "long"]:
            factors = torch.tensor(rope[f"{kind}_factor"])
            out.add_tensor(f"rope_factors_{kind}.weight", factors.numpy())


def write_gguf(path: str, model: PreTrainedModel, tokenizer: tokenizers.Tokenizer) -> None:
    config = model.config
    family = ARCHITECTURES.get(config.model_type, config.model_type)
    out = gguf.GGUFWriter(path, family)
    out.add_block_count(config.num_hidden_layers)
    out.add_context_length(config.max_position_embeddings)
    out.add_embedding_length(config.hidden_size)
    out.add_feed_forward_length(getattr(config, "intermediate_size", 0))
    out.add_head_count(config.num_attention_heads)
    if family == "gpt2":
        out.add_layer_norm_eps(config.layer_norm_epsilon)
    else:
        add_layers(out, config, family)
        out.add_layer_norm_rms_eps(config.norm_eps if family == "lfm2" else config.rms_norm_eps)
        add_rope(out, model)
    if family == "gpt-oss":
        out.add_expert_feed_forward_length(config.intermediate_size)
    optional = {
        "top_k_experts": out.add_expert_used_count,
        "first_k_dense_replace": out.add_leading_dense_block_count,
        "n_shared_experts": out.add_expert_shared_count,
        "moe_intermediate_size": out.add_expert_feed_forward_length,
        "n_group": out.add_expert_group_count,
        "topk_group": out.add_expert_group_used_count,
        "routed_scaling_factor": out.add_expert_weights_scale,
        "norm_topk_prob": out.add_expert_weights_norm,
        "sliding_window": out.add_sliding_window,
        "num_local_experts": out.add_expert_count,
        "num_experts_per_tok": out.add_expert_used_count,
        "attn_logit_softcapping": out.add_attn_logit_softcapping,
        "final_logit_softcapping": out.add_final_logit_softcapping,
    }
    for key, add in optional.items():
        if getattr(config, key, None):
            add(getattr(config, key))

    inner = json.loads(tokenizer.to_str())["model"]
    out.add_tokenizer_model("gpt2")
    out.add_tokenizer_pre("qwen35" if family == "qwen35moe" else "gpt-2")
    out.add_token_list(sorted(inner["vocab"], key=inner["vocab"].get))
    out.add_token_types([3, 3] + [1] * (len(inner["vocab"]) - 2))
    out.add_token_merges([" ".join(pair) for pair in inner["merges"]])
    out.add_bos_token_id(0)
    out.add_eos_token_id(1)

    architecture = next(key for key, name in gguf.MODEL_ARCH_NAMES.items() if name == family)
    names = gguf.get_tensor_name_map(architecture, config.num_hidden_layers)
    for key, value in tensors(model, family):
        # llama.cpp takes only f32 for what is no product's matrix.
        is_matrix = value.dim() > 1 and not key.endswith(("bias", "conv.weight", "conv1d.weight"))
        kind = gguf.GGMLQuantizationType["BF16" if is_matrix else "F32"]
        stored = gguf.quants.quantize(value.contiguous().numpy(), kind)
        own = [
            f"blk.{key.split('.')[2]}.{it}" for end, it in OWN_NAMES.items() if key.endswith(end)
        ]
        name = own[0] if own else names.get_name(key, (".weight", ".bias"))
        out.add_tensor(name, stored, raw_dtype=kind)
    finish(out)


def finish(out: gguf.GGUFWriter) -> None:
    out.write_header_to_file()
    out.write_kv_data_to_file()
    out.write_tensors_to_file()
    out.close()
