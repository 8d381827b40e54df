"""Writes a tiny decoder as a GGUF file, in the conventions of llama.cpp's converter."""

import json
from collections.abc import Iterator

import gguf
import tokenizers
import torch
from transformers import PreTrainedModel

ARCHITECTURES = {"mixtral": "llama", "qwen3_moe": "qwen3moe", "gemma3_text": "gemma3"}


def tensors(model: PreTrainedModel, family: str) -> Iterator[tuple[str, torch.Tensor]]:
    for key, value in model.named_parameters():
        if family == "gpt2" and ".c_" in key and value.dim() == 2:
            value = value.T
        elif family.startswith("gemma") and key.endswith("norm.weight"):
            value = value + 1
        elif family == "llama" and ("q_proj" in key or "k_proj" in key):
            pairs = model.config.hidden_size // model.config.num_attention_heads // 2
            value = value.unflatten(0, (-1, 2, pairs)).transpose(1, 2).flatten(0, 2)
        if key.endswith("experts.gate_up_proj"):
            for part, half in zip(["gate", "up"], value.chunk(2, 1), strict=True):
                yield key.replace("gate_up", part) + ".weight", half
        else:
            yield key + ".weight" * key.endswith("experts.down_proj"), value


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
    out.add_feed_forward_length(config.intermediate_size)
    out.add_head_count(config.num_attention_heads)
    if family == "gpt2":
        out.add_layer_norm_eps(config.layer_norm_epsilon)
    else:
        out.add_head_count_kv(config.num_key_value_heads)
        out.add_layer_norm_rms_eps(config.rms_norm_eps)
        add_rope(out, model)
    optional = {
        "head_dim": out.add_key_length,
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
    out.add_tokenizer_pre("gpt-2")
    out.add_token_list(sorted(inner["vocab"], key=inner["vocab"].get))
    out.add_token_types([3, 3] + [1] * (len(inner["vocab"]) - 2))
    out.add_token_merges([" ".join(pair) for pair in inner["merges"]])
    out.add_bos_token_id(0)
    out.add_eos_token_id(1)

    architecture = next(key for key, name in gguf.MODEL_ARCH_NAMES.items() if name == family)
    names = gguf.get_tensor_name_map(architecture, config.num_hidden_layers)
    for key, value in tensors(model, family):
        kind = gguf.GGMLQuantizationType["BF16" if value.dim() > 1 else "F32"]
        stored = gguf.quants.quantize(value.contiguous().numpy(), kind)
        out.add_tensor(names.get_name(key, (".weight", ".bias")), stored, raw_dtype=kind)
    out.write_header_to_file()
    out.write_kv_data_to_file()
    out.write_tensors_to_file()
    out.close()
