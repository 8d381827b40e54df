"""Each kind of decoder layer, and each block format, beside llama.cpp on the same GGUF file."""

import pathlib
from collections.abc import Iterator

from driver.language import require_same_logits
from driver.models import SMOLLM2, compiled, converted, download, licence_ids
from driver.report import Result, Row
from driver.sides import BENCH, Bench, Server, chosen, run

# The names are those in tests/transformers/wide.py.
LAYERS = {
    "qwen3_5": ("Gated delta (Qwen3.5)", "Q4_0"),
    "lfm2": ("Short convolution (LFM2)", "Q4_0"),
    "gpt_oss": ("Sinks and experts (gpt-oss)", "MXFP4_MOE"),
    "deepseek_v3": ("Latent attention (DeepSeek)", "Q4_0"),
    "gemma4": ("Shared caches (Gemma 4)", "Q4_0"),
}
FORMATS = ("Q2_K", "Q3_K_S", "Q4_1", "Q5_0", "Q5_1", "IQ4_NL", "IQ4_XS")
DECODE_TOKENS, PROMPT_TOKENS = 32, 256


def gguf(bench: Bench, name: str, storage: str) -> pathlib.Path:
    """Later runs reuse the files."""
    if not (wide := pathlib.Path(f"{name}.gguf")).exists():
        script, partial = BENCH.parent / "tests/transformers/wide.py", wide.with_suffix(".partial")
        tokenizer = download(SMOLLM2, "tokenizer.json") / "tokenizer.json"
        run(bench.torch, script, name, tokenizer, partial)
        partial.replace(wide)
    return converted(bench, wide, wide.with_stem(f"{name}-{storage.lower()}"), storage)


def rows(bench: Bench, name: str, source: pathlib.Path) -> Iterator[Result]:
    artifact = compiled(bench, source, source.stem, "--context", 512, "--batches", 1)
    ids = licence_ids(bench)[:PROMPT_TOKENS]
    with (
        Server(bench.ours, "language", artifact) as zmlc,
        Server(bench.peer, "language", source, bench.threads) as llama,
    ):
        require_same_logits(name, zmlc, llama, *(ids[:end] for end in (40, 100, 160, 220, None)))
        steps = (side.case("decode", DECODE_TOKENS, *ids[:65]) for side in (zmlc, llama))
        ours, theirs = bench.medians(*steps, rounds=5)
        yield Row(f"{name}, decode", ours, "llama.cpp", theirs, 1.0, "token", 2.0)
        ours, theirs = bench.medians(*(it.case("prefill", *ids) for it in (zmlc, llama)), rounds=3)
        yield Row(f"{name}, prompt", ours, "llama.cpp", theirs, 1.3, "token", 2.0)


def hybrids(bench: Bench) -> Iterator[Result]:
    for name in chosen(LAYERS):
        shown, storage = LAYERS[name]
        yield from rows(bench, f"{shown}, {storage}", gguf(bench, name, storage))


def formats(bench: Bench) -> Iterator[Result]:
    for storage in chosen(FORMATS):
        yield from rows(bench, f"Llama, {storage}", gguf(bench, "llama", storage))
