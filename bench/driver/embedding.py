"""MiniLM in f32, beside ONNX Runtime."""

import json
import pathlib
import sys
import time
from collections.abc import Iterator

import numpy as np
from safetensors.numpy import save_file

from driver.models import compiled, download
from driver.network import TOLERANCE, Case, both_sides
from driver.report import Result, Row
from driver.sides import BENCH, Answer, Bench, require_close, run

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
FILES = (
    "1_Pooling/config.json",
    "config.json",
    "model.safetensors",
    "modules.json",
    "sentence_bert_config.json",
    "tokenizer.json",
)
MINILM_ONNX, ONNX_FILE = "Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"


def write_inputs(batch: int, length: int) -> pathlib.Path:
    """The same texts, without padding, as each side takes them."""
    path = pathlib.Path(f"minilm-{batch}x{length}-input.safetensors")
    # The ids below 1,000 are special or unused.
    ids = np.random.default_rng(0).integers(1000, 30_000, (batch, length))
    inputs = {
        "ids": ids.astype(np.int32),
        "lengths": np.full(batch, length, np.int32),
        "input_ids": ids,
        "attention_mask": np.ones_like(ids),
        "token_type_ids": np.zeros_like(ids),
    }
    save_file(inputs, path)
    return path


def operations(folder: pathlib.Path, batch: int, length: int) -> int:
    config = json.loads((folder / "config.json").read_bytes())
    width, wide = config["hidden_size"], config["intermediate_size"]
    # Four projections, the MLP's two matrices, and attention's two products.
    multiply_adds = width * (4 * width + 2 * wide + 2 * length)
    return 2 * batch * length * config["num_hidden_layers"] * multiply_adds


def minilm(bench: Bench) -> Iterator[Result]:
    folder = download(MINILM, *FILES)
    buckets = ("--lengths", "16,64,128", "--batches", "1,8,32", "--context", 128)
    artifact = compiled(bench, folder, "minilm", *buckets)
    with both_sides(bench, artifact, download(MINILM_ONNX, ONNX_FILE) / ONNX_FILE) as sides:
        for batch, length in ((1, 16), (8, 128), (32, 64)):
            work, inputs = f"MiniLM f32, {batch}x{length} tokens", write_inputs(batch, length)
            got, tokens = (side.ask("result", inputs)["result"] for side in sides)
            # The ONNX graph stops short of pooling, so only zmlc is timed doing that.
            pooled = np.reshape(tokens, (batch, length, -1)).mean(axis=1)
            expected = pooled / np.linalg.norm(pooled, axis=1, keepdims=True)
            require_close(work, got, expected.ravel(), TOLERANCE)
            case = Case(work, inputs, operations(folder, batch, length), goal=1.1, aim=1.5)
            yield case.timed(bench, *sides)


def write_lines(count: int) -> pathlib.Path:
    """Runs of words from the project's LICENSE: half have under 20, and a few over 150."""
    path, random = pathlib.Path("lines.txt"), np.random.default_rng(0)
    words = (BENCH.parent / "LICENSE").read_text().split()
    lengths = random.lognormal(3, 0.9, count).clip(1, 250).astype(int)
    starts = random.integers(0, len(words) - 250, count)
    runs = (" ".join(words[at : at + length]) for at, length in zip(starts, lengths, strict=True))
    path.write_text("\n".join(runs) + "\n")
    return path


def lines(bench: Bench) -> Iterator[Result]:
    work, texts = "5,000 lines of mixed length through `zmlc embed`", write_lines(5000)
    folder, model = download(MINILM, *FILES), download(MINILM_ONNX, ONNX_FILE) / ONNX_FILE
    artifact = compiled(bench, folder, "minilm-default")

    def ours() -> Answer:
        begin = time.perf_counter()
        run(bench.zmlc, "embed", artifact, "--input", texts, "--output", "ours.npy")
        return {"seconds": time.perf_counter() - begin}

    def theirs() -> Answer:
        files = (model, folder / "tokenizer.json", texts, "theirs.npy")
        return json.loads(run(sys.executable, BENCH / "onnx_lines.py", *files, bench.threads))

    seconds, peer_seconds = bench.medians(ours, theirs, rounds=3)
    require_close(work, np.load("ours.npy").ravel(), np.load("theirs.npy").ravel(), TOLERANCE)
    yield Row(work, seconds, "ONNX Runtime, sorted batches", peer_seconds, 1.1, aim=1.5)
