"""Writes a few layers of a published decoder's width as a GGUF file, with random weights.

Usage: wide.py NAME TOKENIZER.json OUT.gguf
"""

import sys

import tokenizers
import torch
import transformers
from making import randomize
from tiny_decoders import GLOBAL, LINEAR, LOCAL, Settings
from tiny_gguf import write_gguf


def sized(kind: str, width: int, inner: int, heads: int, kv_heads: int) -> Settings:
    sizes = {"model_type": kind, "hidden_size": width, "intermediate_size": inner}
    return sizes | {"num_attention_heads": heads, "num_key_value_heads": kv_heads}


MODELS: dict[str, Settings] = {
    # Llama-3.2-1B's.
    "llama": sized("llama", 2048, 8192, 32, 8),
    # Qwen3.5-2B's.
    "qwen3_5": sized("qwen3_5_text", 2048, 6144, 8, 2)
    | {"layer_types": [LINEAR] * 3 + [GLOBAL], "linear_num_value_heads": 16},
    # LFM2-1.2B's.
    "lfm2": sized("lfm2", 2048, 8192, 32, 8)
    | {"layer_types": ["conv", "conv", GLOBAL, "conv"], "block_auto_adjust_ff_dim": False},
    # gpt-oss-20b's, with half of its experts.
    "gpt_oss": sized("gpt_oss", 2880, 2880, 64, 8)
    | {"num_hidden_layers": 2, "num_local_experts": 16, "max_position_embeddings": 131072},
    # Moonlight-16B's, with a quarter of its experts and DeepSeek's narrowed queries.
    "deepseek_v3": sized("deepseek_v3", 2048, 11264, 16, 16)
    | {"n_routed_experts": 16, "num_experts_per_tok": 6, "moe_intermediate_size": 1408}
    | {"num_hidden_layers": 3, "first_k_dense_replace": 1, "n_group": 1, "topk_group": 1},
    # Gemma-4-E2B's.
    "gemma4": sized("gemma4_text", 1536, 6144, 8, 1)
    | {"num_hidden_layers": 6, "layer_types": [LOCAL, LOCAL, GLOBAL] * 2}
    | {"num_kv_shared_layers": 3, "sliding_window": 128, "vocab_size_per_layer_input": 49152},
}

if __name__ == "__main__":
    torch.set_grad_enabled(False)
    torch.manual_seed(0)
    tokenizer = tokenizers.Tokenizer.from_file(sys.argv[2])
    settings = {"num_hidden_layers": 4, "max_position_embeddings": 4096, "pad_token_id": 0}
    settings |= {"vocab_size": tokenizer.get_vocab_size(), "bos_token_id": 0, "eos_token_id": 1}
    config = transformers.AutoConfig.for_model(**settings | MODELS[sys.argv[1]])
    model = transformers.AutoModelForCausalLM.from_config(config)
    randomize(model)
    for key, value in model.state_dict().items():
        # Gemma 4 does not scale its scores, which would be so large that rounding chose the key.
        value.mul_(1 / 16 if sys.argv[1] == "gemma4" and "q_norm" in key else 1)
    write_gguf(sys.argv[3], model, tokenizer)
