"""What calling from Python or from C adds."""

import functools
import pathlib
import shutil
import sys
from collections.abc import Iterator

import numpy as np
import onnx
from safetensors.numpy import save_file

from driver import resnet
from driver.network import Network
from driver.report import Check, Result, Row
from driver.sides import BENCH, Bench, Server, Side, Word, require_equal, run

SCRIPTS = BENCH.parent / "scripts"
CALLS = 100_000


@functools.cache
def with_module(bench: Bench) -> tuple[Word, ...]:
    """The command of zmlc's side in Python, but for its arguments."""
    wheel = run(sys.executable, SCRIPTS / "pack_wheel.py", bench.release, "wheel", "--quick")
    shutil.unpack_archive(wheel.decode().strip(), "wheel", "zip")
    return "env", "PYTHONPATH=wheel", sys.executable, BENCH / "python_side.py"


def adding_one(bench: Bench, floats: int) -> pathlib.Path:
    """An ONNX file of this name, its artifact and its input."""
    path = pathlib.Path(f"add-one-{floats}")
    graph = (
        f"add (float[{floats}] x) => (float[{floats}] y) <float one = {{1}}> {{ y = Add(x, one) }}"
    )
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["" : 20]> {graph}')
    onnx.save(model, f"{path}.onnx")
    save_file({"x": np.arange(floats, dtype=np.float32)}, f"{path}.safetensors")
    run(bench.zmlc, "compile", f"{path}.onnx", "-o", f"{path}.zmlc")
    return path


def middle_round(bench: Bench, ours: Side, theirs: Side) -> tuple[float, float]:
    """The seconds of the round with the median ratio. Machines drift by more than these differ."""
    rounds = [(ours()["seconds"], theirs()["seconds"]) for _ in range(bench.rounds or 61)]
    return sorted(rounds, key=lambda it: it[0] / it[1])[len(rounds) // 2]


def bindings(bench: Bench) -> Iterator[Result]:
    run(SCRIPTS / "c-library.sh", bench.release, "c")
    run("cc", "-O2", "-Ic/include", BENCH / "c_side.c", "c/lib/libzmlc.a", "-lm", "-o", "c/side")

    tiny, work = adding_one(bench, 4), "Call from Python that adds 1 to 4 floats"
    with (
        Server(*with_module(bench), f"{tiny}.zmlc") as zmlc,
        Server(sys.executable, BENCH / "onnx_peer.py", f"{tiny}.onnx", bench.threads) as peer,
    ):
        require_equal(work, *(it.case("result", f"{tiny}.safetensors") for it in (zmlc, peer)))
        ours, theirs = middle_round(
            bench, *(it.case("time", f"{tiny}.safetensors") for it in (zmlc, peer))
        )
    yield Row(work, ours, "ONNX Runtime", theirs, 1.0)

    (artifact, weights), work = resnet.model(bench), "ResNet-50 from Python, batch 1"
    inputs = Network(
        "resnet50-1", weights, resnet.forward, "pixel_values", (1, 3, 224, 224)
    ).inputs()
    with (
        Server(*with_module(bench), artifact) as zmlc,
        Server(bench.ours, "network", artifact) as rust,
    ):
        require_equal(work, zmlc.case("result", inputs), rust.case("result", inputs))
        ours, theirs = middle_round(bench, zmlc.case("time", inputs), rust.case("time", inputs))
    yield Row(work, ours, "zmlc from Rust", theirs, 1 / 1.03)

    # The larger input is lent to the plugin, and the smaller is copied.
    artifacts = [f"{it}.zmlc" for it in (tiny, adding_one(bench, 4096))]
    for host, command in {"Python": with_module(bench), "C": ("c/side",)}.items():
        growth = max(int(run(*command, artifact, CALLS)) for artifact in artifacts)
        work = f"Growth in memory over {CALLS:,} calls from {host}"
        yield Check(work, growth / 1e6, 8 * CALLS / 1e6, "a leak of 8 bytes in each call", "MB")
