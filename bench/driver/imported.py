"""ONNX files, compiled by zmlc and run by ONNX Runtime as they are."""

import json
import pathlib
import shutil
import sys
import time
from collections.abc import Iterator

import numpy as np
import onnx
from safetensors.numpy import save_file

from driver import embedding
from driver.models import compiled, download
from driver.network import TOLERANCE, Case, both_sides
from driver.onnx_file import operations
from driver.report import Check, Result, Row
from driver.sides import BENCH, Answer, Bench, first_output, peak_resident, require_close, run

GOAL, AIM = 1.05, 1.5
# The names that torch_export.py knows.
EXPORTS = {
    "resnet50": "ResNet-50",
    "mobilenet": "MobileNetV2",
    "vit": "ViT-base",
    "whisper": "Whisper-tiny's encoder",
}
# Each int8 layer rounds its input, so a last digit that differs becomes a whole step, and ONNX
# Runtime differs even from itself. So zmlc may be this much further from the f32 result than it is.
INT8_MARGIN = 1.1


def exported(bench: Bench, name: str) -> pathlib.Path:
    """Later runs reuse the file, and the data beside it."""
    folder = pathlib.Path(f"torch-{name}")
    if not folder.exists():
        partial = folder.with_suffix(".partial")
        shutil.rmtree(partial, ignore_errors=True)
        partial.mkdir()
        run(bench.torch, BENCH / "torch_export.py", name, partial / "model.onnx")
        partial.replace(folder)
    return folder / "model.onnx"


def random_input(model: pathlib.Path) -> pathlib.Path:
    (declared,) = onnx.load(model, load_external_data=False).graph.input
    shape = [dim.dim_value for dim in declared.type.tensor_type.shape.dim]
    path = model.with_name("input.safetensors")
    save_file({declared.name: np.random.default_rng(1).standard_normal(shape, np.float32)}, path)
    return path


def exports(bench: Bench) -> Iterator[Result]:
    for name, title in EXPORTS.items():
        model = exported(bench, name)
        case = Case(f"{title}, from PyTorch", random_input(model), operations(model), GOAL, AIM)
        with both_sides(bench, compiled(bench, model, model.parent.name), model) as sides:
            got, expected = (side.ask("result", case.inputs)["result"] for side in sides)
            require_close(case.work, got, expected, TOLERANCE)
            yield case.timed(bench, *sides)


def minilm(bench: Bench) -> Iterator[Result]:
    folder = download(embedding.MINILM, "config.json")
    inputs, count = embedding.write_inputs(8, 128), embedding.operations(folder, 8, 128)
    sizes = ("--dim", "batch_size=8", "--dim", "sequence_length=128")
    for storage, file in (("f32", "onnx/model.onnx"), ("int8", "onnx/model_quantized.onnx")):
        model = download(embedding.MINILM_ONNX, file) / file
        artifact = compiled(bench, model, f"onnx-minilm-{storage}", *sizes)
        case = Case(f"The hub's MiniLM in {storage}, 8x128 tokens", inputs, count, GOAL, AIM)
        with both_sides(bench, artifact, model) as sides:
            got, theirs = (np.array(side.ask("result", inputs)["result"]) for side in sides)
            if storage == "f32":
                exact, tolerance = theirs, TOLERANCE
            else:
                their_error = np.linalg.norm(theirs - exact) / np.linalg.norm(exact)
                tolerance = INT8_MARGIN * float(their_error)
            require_close(case.work, got, exact, tolerance)
            yield case.timed(bench, *sides)


def start(bench: Bench) -> Iterator[Result]:
    """ONNX Runtime's clock starts only once Python has imported it."""
    work, model = "Process start to first result, ResNet-50", exported(bench, "resnet50")
    artifact, inputs = compiled(bench, model, model.parent.name), random_input(model)
    command = (bench.zmlc, "run", artifact, "--input", inputs, "--strict", "--json")

    def theirs() -> Answer:
        peer = (sys.executable, BENCH / "onnx_peer.py", model, bench.threads, inputs)
        return json.loads(run(*peer))

    (result,) = json.loads(run(*command)).values()
    require_close(work, np.ravel(result["values"]), theirs()["result"], TOLERANCE)
    ours, other = bench.medians(first_output(*command), theirs, rounds=9)
    yield Row(work, ours, "ONNX Runtime", other, GOAL, aim=AIM)


def compiling(bench: Bench) -> Iterator[Result]:
    model = exported(bench, "vit")
    weights = model.with_suffix(".onnx.data").stat().st_size / 1e6
    begin = time.perf_counter()
    # In one process, so that its peak is all there is.
    command = ("env", "ZMLC_COMPILE_WORKER=1", bench.zmlc, "compile", model, "-o", "vit.zmlc")
    peak = peak_resident(*command)[0] / 1e6
    yield Check("Compiling ViT-base", time.perf_counter() - begin, 30, "the goal", "s")
    basis = f"2.5 times {weights:.0f} MB of weights"
    yield Check("Peak memory, compiling ViT-base", peak, 2.5 * weights, basis, "MB")
