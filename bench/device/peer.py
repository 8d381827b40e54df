"""A Llama as PyTorch runs it best.

It has joined matrices, compiled layers, fused attention and a static cache, in one CUDA graph.
"""

import torch
import transformers
from torch.nn import functional

from .common import DEVICE, compiled, graphed_seconds


def times(x: torch.Tensor, matrix: torch.Tensor) -> torch.Tensor:
    if matrix.dtype == torch.bfloat16:
        return x @ matrix.T
    scale = x.abs().amax().float().clamp(min=1e-12) / 448
    rounded = (x.flatten(0, 1) / scale).to(matrix.dtype)
    sums = torch._scaled_mm(rounded, matrix.T, scale, scale.new_ones(()), out_dtype=x.dtype)
    return sums.unflatten(0, x.shape[:2])


def layer(
    x: torch.Tensor, weights: list[torch.Tensor], cache: torch.Tensor, angles: torch.Tensor
) -> torch.Tensor:
    """The tokens are the last that the cache holds."""
    first, mixing, output, second, up, down = weights
    tokens, width, shared = x.shape[1], cache.shape[-1], cache.shape[2]
    heads = times(functional.rms_norm(x, first.shape, first, 1e-6), mixing)
    heads = heads.unflatten(2, (-1, width)).transpose(1, 2)
    low, high = heads[:, :-shared].chunk(2, -1)
    cos, sin = angles
    turned = torch.cat([low * cos - high * sin, high * cos + low * sin], -1).to(x.dtype)
    cache[0, :, :, -tokens:], cache[1, :, :, -tokens:] = turned[:, -shared:], heads[:, -shared:]
    mixed = functional.scaled_dot_product_attention(
        turned[:, :-shared], cache[0], cache[1], is_causal=tokens > 1, enable_gqa=True
    )
    x = x + times(mixed.transpose(1, 2).flatten(2), output)
    gate, factor = times(functional.rms_norm(x, second.shape, second, 1e-6), up).chunk(2, -1)
    return x + times(functional.silu(gate) * factor, down)


class Peer:
    def __init__(self, model: transformers.LlamaForCausalLM, dtype: torch.dtype) -> None:
        def joined(*parts: torch.nn.Linear) -> torch.Tensor:
            return torch.cat([it.weight for it in parts]).to(dtype)

        self.model, self.layer = model, compiled(layer)
        self.weights = [
            [
                it.input_layernorm.weight.data,
                joined(it.self_attn.q_proj, it.self_attn.k_proj, it.self_attn.v_proj),
                joined(it.self_attn.o_proj),
                it.post_attention_layernorm.weight.data,
                joined(it.mlp.gate_proj, it.mlp.up_proj),
                joined(it.mlp.down_proj),
            ]
            for it in model.model.layers
        ]

    def seconds(self, sequences: int, tokens: int, length: int) -> float:
        """Of a step for the last `tokens` of texts of this `length`. They are one token, or all."""
        config, inner = self.model.config, self.model.model
        sizes = (2, sequences, config.num_key_value_heads, length, config.head_dim)
        caches = [torch.zeros(sizes, dtype=torch.bfloat16, device=DEVICE) for _ in self.weights]
        ids = torch.randint(config.vocab_size, (sequences, tokens), device=DEVICE)
        turns = torch.arange(length - tokens, length, device=DEVICE)[:, None]
        turns = turns * inner.rotary_emb.inv_freq.float()
        angles = torch.stack([turns.cos(), turns.sin()])

        def scores() -> torch.Tensor:
            x = inner.embed_tokens(ids)
            for weights, cache in zip(self.weights, caches, strict=True):
                x = self.layer(x, weights, cache, angles)
            logits: torch.Tensor = self.model.lm_head(inner.norm(x[:, -1]))
            return logits

        if tokens == length:
            expected = self.model(ids, logits_to_keep=1).logits[:, 0].float()
            error = (scores() - expected).norm() / expected.norm()
            assert error < 0.5, f"the peer is off by {error}, and so does other work"
        return graphed_seconds(lambda: scores().argmax(-1))
