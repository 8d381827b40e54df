"""The models and the text that the rows share. GGUF files are kept between runs; artifacts not."""

import functools
import json
import os
import pathlib

import numpy as np
from huggingface_hub import hf_hub_download
from safetensors.numpy import save_file

from driver.gguf_file import convert_smollm2
from driver.sides import BENCH, Bench, Word, run

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
SMOLLM2_LARGE = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
TINY = """func.func @main(%x: tensor<4xf32>) -> tensor<4xf32> {
  %y = stablehlo.add %x, %x : tensor<4xf32>
  return %y : tensor<4xf32>
}"""


def download(model: str, *files: str) -> pathlib.Path:
    """The folder that holds these files of a model on the hub."""
    paths = [pathlib.Path(hf_hub_download(model, file)) for file in files]
    return paths[-1].parents[files[-1].count("/")]


def converted(bench: Bench, source: pathlib.Path, path: pathlib.Path, storage: str) -> pathlib.Path:
    """A GGUF file that llama.cpp has quantized, or widened to f16."""
    if not path.exists():
        partial = path.with_suffix(".partial")
        run(bench.peer, "quantize", source, partial, storage.lower())
        partial.replace(path)
    return path


def smollm2_gguf(bench: Bench, storage: str, model: str = SMOLLM2) -> pathlib.Path:
    """`storage` is f16, bf16, Q8_0, Q4_0 or Q4_K_M."""
    path = pathlib.Path(f"smollm2{'' if model == SMOLLM2 else '-large'}-{storage.lower()}.gguf")
    if path.exists():
        return path
    if storage != "f16":
        return converted(bench, smollm2_gguf(bench, "f16", model), path, storage)
    convert_smollm2(download(model, "config.json", "tokenizer.json", "model.safetensors"), path)
    return path


@functools.cache
def compiled(bench: Bench, source: Word, name: str, *flags: Word) -> pathlib.Path:
    artifact = pathlib.Path(f"{name}.zmlc")
    run(bench.zmlc, "compile", source, "-o", artifact, *flags)
    # Writing it back to the disk would otherwise overlap the measurements.
    os.sync()
    return artifact


@functools.cache
def exported(bench: Bench, weights: pathlib.Path) -> pathlib.Path:
    """The artifact of the model in src/export.rs that the weights' file is named after."""
    artifact = weights.with_suffix(".zmlc")
    run(bench.ours, "export", weights.stem, weights, artifact)
    os.sync()
    return artifact


def tiny_artifact(bench: Bench) -> tuple[pathlib.Path, pathlib.Path]:
    """A program that does next to nothing, and a file with its input."""
    source, inputs = pathlib.Path("tiny.mlir"), pathlib.Path("tiny-input.safetensors")
    source.write_text(TINY)
    save_file({"arg0": np.ones(4, np.float32)}, inputs)
    return compiled(bench, source, "tiny"), inputs


def smollm2_artifact(bench: Bench, storage: str, context: int | None = None) -> pathlib.Path:
    source = smollm2_gguf(bench, storage)
    if context is None:
        return compiled(bench, source, source.stem)
    return compiled(bench, source, f"{source.stem}-{context}", "--context", context)


@functools.cache
def licence_ids(bench: Bench) -> list[int]:
    """The project's LICENSE in SmolLM2's tokens."""
    licence = BENCH.parent / "LICENSE"
    return json.loads(run(bench.peer, "tokenize", smollm2_gguf(bench, "f16"), licence))
