"""Many kinds of full-size models, beside the faster of ONNX Runtime and OpenVINO."""

import contextlib
import http.client
import json
import os
import pathlib
import statistics
import sys
from collections.abc import Iterator

import numpy as np
from safetensors.numpy import load_file, save_file

from driver.bindings import with_module
from driver.cases import measure
from driver.models import compiled, tiny_artifact
from driver.network import TOLERANCE
from driver.onnx_file import operations
from driver.peak import peak_loop
from driver.report import Integers, Mean, Model, Narrow, Peak, Result
from driver.serving import serving
from driver.sides import (
    BENCH,
    Bench,
    Server,
    Side,
    distance,
    high_water,
    peak_resident,
    require_close,
    run,
)
from zoo.catalog import MODELS, Entry

FOLDER = pathlib.Path("zoo")
ROUNDS = 5


def exported(bench: Bench) -> dict[str, Entry]:
    """All, unless ZOO names some."""
    names = os.environ.get("ZOO", "").split() or list(MODELS)
    if unknown := [name for name in names if name not in MODELS]:
        sys.exit(f"the zoo has no {unknown[0]}; choose from {', '.join(MODELS)}")
    if missing := [name for name in names if not (FOLDER / name).exists()]:
        run("env", f"PYTHONPATH={BENCH}", bench.torch, "-m", "zoo.export", FOLDER, *missing)
    return {name: MODELS[name] for name in names}


def write_inputs(entry: Entry, batch: int) -> pathlib.Path:
    path = FOLDER / "inputs.safetensors"
    save_file(entry.draw(np.random.default_rng(1), batch), path)
    return path


def over_http(connection: http.client.HTTPConnection, model: str, inputs: pathlib.Path) -> Side:
    """With the tensors as bytes in both directions."""
    arrays = load_file(inputs)
    described = [
        {
            "name": name,
            "datatype": "INT64" if name == "ids" else "FP32",
            "shape": array.shape,
            "parameters": {"binary_data_size": array.nbytes},
        }
        for name, array in arrays.items()
    ]
    header = json.dumps({"inputs": described, "parameters": {"binary_data_output": True}}).encode()
    body = b"".join([header, *(array.tobytes() for array in arrays.values())])
    fields = {"Inference-Header-Content-Length": str(len(header))}

    def call() -> None:
        connection.request("POST", f"/v2/models/{model}/infer", body, fields)
        response = connection.getresponse()
        answer = response.read()
        if response.status != 200:
            sys.exit(f"the server answered {response.status}: {answer.decode()}")

    call()
    return lambda: {"seconds": measure(call)}


def compare(bench: Bench, name: str, batch: int, plugin: int) -> Iterator[Model | Narrow]:
    """`plugin` is the memory of a program that does next to nothing."""
    entry, source = MODELS[name], FOLDER / name / "model.onnx"
    work, inputs, size = (
        f"{entry.title}, batch {batch}",
        write_inputs(entry, batch),
        f"batch={batch}",
    )
    wide = compiled(bench, source, f"zoo-{name}-{batch}", "--dim", size)
    narrow = compiled(bench, source, f"{wide.stem}-bf16", "--dim", size, "--precision", "bf16")
    openvino = (sys.executable, BENCH / "openvino_peer.py", source, bench.threads, batch)
    onnx = (sys.executable, BENCH / "onnx_peer.py", source, bench.threads)
    with contextlib.ExitStack() as stack:
        sides = [
            stack.enter_context(side)
            for side in (
                Server(*with_module(bench), wide),
                Server(*onnx, BATCH=str(batch)),
                Server(*openvino, "f32"),
                Server(*with_module(bench), narrow),
                Server(*openvino, "default"),
            )
        ]
        ours, exact, theirs, *rounded = (side.ask("sample", inputs)["result"] for side in sides)
        require_close(work, ours, exact, TOLERANCE)
        require_close(f"{work}, in OpenVINO", theirs, exact, 10 * TOLERANCE)
        port = stack.enter_context(serving(bench, wide, "--max-body", 1 << 28))
        connection = http.client.HTTPConnection("127.0.0.1", port)
        stack.callback(connection.close)
        served = over_http(connection, wide.stem, inputs)
        cases = [side.case("time", inputs) for side in sides]
        python, onnx_time, openvino_time, *narrow_times, server, each = bench.medians(
            *cases, served, stack.enter_context(peak_loop(bench)), rounds=ROUNDS
        )
        memory = [high_water(side.process) for side in sides[:2]]
    timed = json.loads(
        run(bench.zmlc, "bench", wide, "--input", inputs, "--time", "0.25", "--json")
    )
    command = timed["entries"][0]["buckets"][0]["latency_ms"]["p50"] / 1e3
    for artifact in wide, narrow:
        artifact.unlink()
    peak = Peak(operations(source, batch), 1 / each)
    times = (python, command, server, onnx_time, openvino_time)
    yield Model(work, entry.aside, *times, peak, memory[0], memory[1] + plugin)
    our_error, their_error = (distance(it, exact) for it in rounded)
    yield Narrow(work, narrow_times[0], narrow_times[1], onnx_time, our_error, their_error)


def zoo(bench: Bench) -> Iterator[Result]:
    models = exported(bench)
    tiny, _ = tiny_artifact(bench)
    plugin = peak_resident(bench.zmlc, "bench", tiny, "--time", "0.1")[0]
    results = [
        result
        for name, entry in models.items()
        for batch in (1, entry.batch)
        for result in compare(bench, name, batch, plugin)
    ]
    wide = [it for it in results if isinstance(it, Model)]
    narrow = [it for it in results if isinstance(it, Narrow)]
    yield from results
    means = [
        (
            f"f32, {which}",
            "the faster peer",
            [it.ratio for it in wide if it.aside in aside],
            1.25,
            2.0,
        )
        for which, aside in (("all", (False, True)), ("profiled", (False,)), ("set aside", (True,)))
    ]
    if "avx512_bf16" in pathlib.Path("/proc/cpuinfo").read_text():
        means += [
            ("bf16", "OpenVINO's default", [it.ratio for it in narrow], 1.1, 1.5),
            ("bf16", "ONNX Runtime in f32", [it.onnx / it.seconds for it in narrow], 2.0, 4.0),
        ]
    for work, peer, ratios, goal, aim in means:
        if ratios:
            yield Mean(work, peer, statistics.geometric_mean(ratios), min(ratios), goal, aim)


def compare_quantized(bench: Bench, name: str, form: str, batch: int) -> Integers:
    entry, source = MODELS[name], FOLDER / name / f"{form}.onnx"
    if not source.exists():
        module = "-m", "zoo.quantize", FOLDER, f"{name}-{form}"
        run("env", f"PYTHONPATH={BENCH}", sys.executable, *module)
    work, inputs = f"{entry.title}, {form}, batch {batch}", write_inputs(entry, batch)
    artifact = compiled(bench, source, f"zoo-{name}-{form}-{batch}", "--dim", f"batch={batch}")

    def onnx(path: pathlib.Path) -> Server:
        return Server(sys.executable, BENCH / "onnx_peer.py", path, bench.threads, BATCH=str(batch))

    with onnx(source.with_stem("model")) as floats:
        exact = floats.ask("sample", inputs)["result"]
    with contextlib.ExitStack() as stack:
        sides = [
            stack.enter_context(it) for it in (Server(*with_module(bench), artifact), onnx(source))
        ]
        if form != "QOperator":
            peer = BENCH / "openvino_peer.py", source, bench.threads, batch, "default"
            sides.append(stack.enter_context(Server(sys.executable, *peer)))
        ours, theirs, *_ = (distance(it.ask("sample", inputs)["result"], exact) for it in sides)
        # Each layer rounds, so the two sides part about as far as either does from the f32 model.
        if not ours <= 1.25 * theirs:
            sys.exit(
                f"{work}: zmlc is {ours:.3g} from the f32 model, and ONNX Runtime {theirs:.3g}"
            )
        seconds = bench.medians(*(it.case("time", inputs) for it in sides), rounds=ROUNDS)
    artifact.unlink()
    openvino = seconds[2] if len(seconds) > 2 else None
    return Integers(work, entry.aside, seconds[0], seconds[1], openvino, ours, theirs)


def int8(bench: Bench) -> Iterator[Result]:
    results = [
        compare_quantized(bench, name, form, batch)
        for name, entry in exported(bench).items()
        for form in entry.quantized
        for batch in (1, entry.batch)
    ]
    yield from results
    if ratios := [it.ratio for it in results]:
        yield Mean(
            "int8", "the faster peer", statistics.geometric_mean(ratios), min(ratios), 1, 1.5
        )
