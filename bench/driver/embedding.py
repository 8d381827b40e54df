"""MiniLM in f32, beside ONNX Runtime."""

import json
import pathlib
from collections.abc import Iterator

import numpy as np
from safetensors.numpy import save_file

from driver.models import compiled, download
from driver.network import TOLERANCE, Case, both_sides
from driver.report import Result
from driver.sides import Bench, require_close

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
