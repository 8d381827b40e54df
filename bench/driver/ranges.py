"""Models that are compiled once for all sizes: beside ONNX Runtime, and beside exact artifacts."""

import contextlib
import os
import pathlib
import statistics
import sys
import time
from collections.abc import Iterator

import numpy as np
from safetensors.numpy import save_file

from driver.bindings import with_module
from driver.network import TOLERANCE
from driver.report import Check, Mean, Result, Row
from driver.sides import BENCH, Bench, Server, chosen, require_close, run
from zoo.ranged import RANGED, Ranged

FOLDER = pathlib.Path("ranged")
ROUNDS = 5


def compile_seconds(bench: Bench, name: str, artifact: pathlib.Path, sizes: list[str]) -> float:
    run(bench.zmlc, "cache", "clean")
    entry, start = RANGED[name], time.perf_counter()
    dims = (f"--dim={dim}={it}" for dim, it in zip(entry.ranges, sizes, strict=True))
    run(bench.zmlc, "compile", FOLDER / name / "model.onnx", "-o", artifact, *entry.flags, *dims)
    seconds = time.perf_counter() - start
    os.sync()
    return seconds


def compare(bench: Bench, name: str, entry: Ranged) -> Iterator[Result]:
    source, inputs = FOLDER / name / "model.onnx", FOLDER / "inputs.safetensors"
    whole, exact = FOLDER / "whole.zmlc", FOLDER / "exact.zmlc"
    ends = [f"{low}..{high}" for low, high in entry.ranges.values()]
    compiling, each, ratios, costs = compile_seconds(bench, name, whole, ends), [], [], []
    with contextlib.ExitStack() as stack:
        ours = stack.enter_context(Server(*with_module(bench), whole))
        peer = sys.executable, BENCH / "onnx_peer.py", source, bench.threads
        theirs = stack.enter_context(Server(*peer))
        for sizes in entry.spread:
            work = f"{entry.title}, at {' x '.join(map(str, dict.fromkeys(sizes)))}"
            save_file(entry.draw(np.random.default_rng(1), *sizes), inputs)
            each.append(compile_seconds(bench, name, exact, list(map(str, sizes))))
            with Server(*with_module(bench), exact) as fitted:
                sides = ours, fitted, theirs
                *results, expected = (it.ask("sample", inputs)["result"] for it in sides)
                for result in results:
                    require_close(work, result, expected, entry.tolerance or TOLERANCE)
                cases = (it.case("time", inputs) for it in sides)
                ranged, fixed, onnx = bench.medians(*cases, rounds=ROUNDS)
            ratios.append(onnx / ranged)
            costs.append(ranged / fixed)
            # The goal is for the mean.
            yield Row(work, ranged, "ONNX Runtime", onnx, 0)
    for artifact in whole, exact:
        artifact.unlink()
    yield Mean(entry.title, "ONNX Runtime", statistics.geometric_mean(ratios), min(ratios), 1, 1.5)
    cost, slower = statistics.mean(costs), compiling / statistics.mean(each)
    yield Check(f"{entry.title}, a call", cost, 1.15, "times that of an exact artifact", "x")
    yield Check(f"{entry.title}, compiling", slower, 6, "times that for one size", "x")


def ranges(bench: Bench) -> Iterator[Result]:
    names = chosen(RANGED)
    if missing := [name for name in names if not (FOLDER / name).exists()]:
        run("env", f"PYTHONPATH={BENCH}", bench.torch, "-m", "zoo.export_ranged", FOLDER, *missing)
    for name in names:
        yield from compare(bench, name, RANGED[name])
