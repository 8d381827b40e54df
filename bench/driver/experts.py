"""A Mixtral with random weights, decoding with 2 of its 16 experts and with all of them."""

import json
import pathlib
import shutil
import sys
from collections.abc import Iterator

import numpy as np

from driver.models import SMOLLM2, compiled, download
from driver.random_weights import RandomWeights, kept
from driver.report import Result, Row
from driver.sides import Bench, Server

# Mixtral's proportions at an eighth of its width, with SmolLM2's vocabulary.
LAYERS, WIDTH, INNER, HEADS, KV_HEADS, VOCABULARY, EXPERTS = 8, 512, 1792, 8, 2, 49152, 16
CONFIG = {
    "model_type": "mixtral",
    "num_hidden_layers": LAYERS,
    "hidden_size": WIDTH,
    "intermediate_size": INNER,
    "num_attention_heads": HEADS,
    "num_key_value_heads": KV_HEADS,
    "vocab_size": VOCABULARY,
    "num_local_experts": EXPERTS,
}
TOKENS = 64


def draw(weights: RandomWeights) -> None:
    narrow = WIDTH // HEADS * KV_HEADS
    weights.normal("model.embed_tokens.weight", (VOCABULARY, WIDTH), 1)
    weights.normal("model.norm.weight", (WIDTH,), 0.1, mean=1)
    weights.product("lm_head", VOCABULARY, WIDTH, bias=False)
    for layer in (f"model.layers.{n}" for n in range(LAYERS)):
        for name in ("input_layernorm", "post_attention_layernorm"):
            weights.normal(f"{layer}.{name}.weight", (WIDTH,), 0.1, mean=1)
        for name, size in (("q", WIDTH), ("k", narrow), ("v", narrow), ("o", WIDTH)):
            weights.product(f"{layer}.self_attn.{name}_proj", size, WIDTH, bias=False)
        weights.product(f"{layer}.block_sparse_moe.gate", EXPERTS, WIDTH, bias=False)
        for expert in (f"{layer}.block_sparse_moe.experts.{n}" for n in range(EXPERTS)):
            for name, *shape in (("w1", INNER, WIDTH), ("w2", WIDTH, INNER), ("w3", INNER, WIDTH)):
                weights.product(f"{expert}.{name}", *shape, bias=False)
        weights.arrays = {name: it.astype(np.float16) for name, it in weights.arrays.items()}


def artifact(bench: Bench, active: int) -> pathlib.Path:
    folder = pathlib.Path(f"experts-{active}")
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    (folder / "model.safetensors").symlink_to(kept("experts", draw).resolve())
    (folder / "config.json").write_text(json.dumps(CONFIG | {"num_experts_per_tok": active}))
    shutil.copy(download(SMOLLM2, "tokenizer.json") / "tokenizer.json", folder)
    return compiled(bench, folder, folder.name, "--batches", 1)


def experts(bench: Bench) -> Iterator[Result]:
    work = f"Mixtral, f16, decode with 2 of {EXPERTS} experts"
    with (
        Server(bench.ours, "language", artifact(bench, 2)) as few,
        Server(bench.ours, "language", artifact(bench, EXPERTS)) as every,
    ):
        sides = [server.case("decode", TOKENS, 1) for server in (few, every)]
        # A token that came again and again would find its experts in the processor's cache.
        if any(len(set(side()["result"])) < TOKENS // 2 for side in sides):
            sys.exit(f"{work}: the model repeats itself")
        seconds, all_seconds = bench.medians(*sides, rounds=7)
    yield Row(work, seconds, f"zmlc with all {EXPERTS}", all_seconds, goal=3.0, unit="token")
