"""Hybrid, latent and sparse decoders, each with the options that change its maths."""

from typing import Any

from making import DECODER, PROMPT, byte_pairs, case, save, save_tokenizer
from reference import generate
from tiny_gguf import write_gguf

Settings = dict[str, Any]
LOCAL, GLOBAL, LINEAR = "sliding_attention", "full_attention", "linear_attention"
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 24}
ROUTED = {"n_routed_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 8}
ROUTED |= {"n_group": 3, "topk_group": 2, "first_k_dense_replace": 1, "routed_scaling_factor": 1.5}
LATENT: Settings = ROUTED | {"model_type": "deepseek_v3", "num_key_value_heads": 2}
LATENT |= {"kv_lora_rank": 12, "qk_rope_head_dim": 4, "qk_nope_head_dim": 6, "v_head_dim": 10}
DELTA: Settings = {"head_dim": 16, "layer_types": [LINEAR, GLOBAL], "linear_conv_kernel_dim": 4}
DELTA |= {"linear_num_key_heads": 2, "linear_num_value_heads": 4}
DELTA |= {"linear_key_head_dim": 8, "linear_value_head_dim": 6}
GEMMA: Settings = {"model_type": "gemma4_text", "head_dim": 8, "global_head_dim": 16}
GEMMA |= {"sliding_window": 5, "vocab_size_per_layer_input": 288, "pad_token_id": 0}
OSS: Settings = {"model_type": "gpt_oss", "head_dim": 8, "sliding_window": 5}
OSS |= {"num_local_experts": 4, "num_experts_per_tok": 2}

# These are also written as GGUF files.
USUAL: dict[str, Settings] = {
    "smollm3": {"model_type": "smollm3", "num_hidden_layers": 4},
    "glm4_moe": ROUTED
    | {"model_type": "glm4_moe", "head_dim": 8, "attention_bias": True, "use_qk_norm": True},
    "gpt_oss": OSS | {"rope_parameters": YARN | {"rope_theta": 100.0, "truncate": False}},
    "deepseek_v3": LATENT
    | {"q_lora_rank": 8}
    | {"rope_parameters": YARN | {"rope_theta": 100.0, "mscale": 0.8, "mscale_all_dim": 0.8}},
    "lfm2": {"model_type": "lfm2", "layer_types": ["conv", GLOBAL], "norm_eps": 0.01}
    | {"block_auto_adjust_ff_dim": False},
    "qwen3_5": DELTA | {"model_type": "qwen3_5_text"},
    "qwen3_5_moe": DELTA
    | {"model_type": "qwen3_5_moe_text", "num_experts": 4, "num_experts_per_tok": 2}
    | {"moe_intermediate_size": 8, "shared_expert_intermediate_size": 12},
    "gemma4": GEMMA
    | {"num_hidden_layers": 4, "layer_types": [LOCAL, GLOBAL] * 2, "num_kv_shared_layers": 2}
    | {"hidden_size_per_layer_input": 4, "use_double_wide_mlp": True}
    | {"final_logit_softcapping": 3.0},
    "gemma4_moe": GEMMA
    | {"layer_types": [LOCAL, GLOBAL], "hidden_size_per_layer_input": 0, "num_key_value_heads": 2}
    | {"attention_k_eq_v": True, "num_global_key_value_heads": 1, "enable_moe_block": True}
    | {"num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 8},
}
OTHERS: dict[str, Settings] = {
    "smollm3_windows": {"model_type": "smollm3", "no_rope_layers": [0, 1], "sliding_window": 5}
    | {"use_sliding_window": True, "attention_bias": True, "mlp_bias": True}
    | {"tie_word_embeddings": False},
    "glm4_moe_plain": ROUTED
    | {"model_type": "glm4_moe", "n_group": 1, "topk_group": 1, "norm_topk_prob": False}
    | {"first_k_dense_replace": 0, "n_shared_experts": 2, "partial_rotary_factor": 1.0},
    "gpt_oss_clamped": OSS
    | {"swiglu_limit": 0.5, "swiglu_alpha": 1.2, "attention_bias": False}
    | {"layer_types": [GLOBAL, LOCAL], "max_position_embeddings": 131072},
    "deepseek_v3_plain": LATENT
    | {"q_lora_rank": None, "rope_interleave": False, "attention_bias": True}
    | {"rope_parameters": YARN | {"rope_theta": 100.0, "mscale": 1.0, "mscale_all_dim": 0.5}},
    "lfm2_biased": {"model_type": "lfm2", "full_attn_idxs": [0], "num_hidden_layers": 3}
    | {"conv_bias": True, "conv_L_cache": 5, "block_multiple_of": 8},
    "qwen3_5_even": DELTA
    | {"model_type": "qwen3_5_text", "linear_num_value_heads": 2, "linear_conv_kernel_dim": 2}
    | {"attention_bias": True, "partial_rotary_factor": 0.5, "tie_word_embeddings": True},
}


def recent(sizes: Settings | None = None, prompt: str = PROMPT) -> None:
    """`sizes` take the place of any that a model has."""
    tokenizer = byte_pairs(["<s>", "</s>"])
    for name, own in (USUAL | OTHERS).items():
        settings = DECODER | own
        settings |= {key: it for key, it in (sizes or {}).items() if settings.get(key)}
        model = save(name, "AutoModelForCausalLM", settings)
        save_tokenizer(name, tokenizer)
        run, flags = generate(name, prompt), "" if sizes else "--lengths 8 --context 96"
        case(name, run, flags=flags)
        if name in USUAL:
            write_gguf(f"{name}.gguf", model, tokenizer)
            case(f"{name}.gguf", run, flags=flags)


GROUPS = [recent]
