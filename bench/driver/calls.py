"""Calls, MNIST and a start, beside JAX, and how the times to trace and to compile grow."""

import sys
from collections.abc import Iterator

import numpy as np
from safetensors.numpy import save_file

from driver.peak import beside_peak
from driver.report import Result, Row
from driver.sides import BENCH, Bench, Server, Side, first_output, require_equal

JAX = (sys.executable, BENCH / "jax_peer.py")
PIXELS, HIDDEN, DIGITS, BATCH = 784, 500, 10, 1000


def write_inputs() -> None:
    rng = np.random.default_rng(0)
    shapes = {
        "fc1.weight": (HIDDEN, PIXELS),
        "fc1.bias": (HIDDEN,),
        "fc2.weight": (DIGITS, HIDDEN),
        "fc2.bias": (DIGITS,),
    }
    weights = {name: rng.standard_normal(shape, np.float32) for name, shape in shapes.items()}
    images = rng.integers(0, 256, (BATCH, 28, 28), np.uint8)
    tiny = np.arange(4, dtype=np.float32)
    save_file(weights, "weights.safetensors")
    save_file({"tiny": tiny, "one": images[0], "batch": images}, "inputs.safetensors")
    save_file({"arg0": images[0]}, "image.safetensors")


def calls(bench: Bench) -> Iterator[Result]:
    def row(work: str, goal: float, ours: Side, theirs: Side) -> Row:
        require_equal(work, ours, theirs)
        seconds, peer_seconds = bench.medians(ours, theirs)
        return Row(work, seconds, "JAX", peer_seconds, goal)

    write_inputs()
    with Server(bench.ours, "calls") as zmlc, Server(*JAX) as jax:
        yield row("Call that adds 1 to 4 floats", 3.0, zmlc.case("tiny"), jax.case("tiny"))
        yield row("MNIST, batch 1", 1.0, zmlc.case("one"), jax.case("one"))

    run = ("run", "bench.zmlc", "--entry", "one", "--input", "image.safetensors", "--strict")
    ours, theirs = first_output(bench.zmlc, *run), first_output(*JAX, "--first-result")
    yield row("Process start to first MNIST result", 10.0, ours, theirs)


def mnist(bench: Bench) -> Iterator[Result]:
    work, operations = f"MNIST, batch {BATCH:,}", 2 * BATCH * HIDDEN * (PIXELS + DIGITS)
    write_inputs()
    with Server(bench.ours, "calls") as zmlc, Server(*JAX) as jax:
        ours, theirs = zmlc.case("batch"), jax.case("batch")
        require_equal(work, ours, theirs)
        # JAX's products run in YNNPACK, which --xla_cpu_max_isa does not hold to a level.
        seconds, peer_seconds, peak = beside_peak(
            bench, ours, None if bench.held else theirs, operations, rounds=15
        )
    yield Row(work, seconds, "JAX", peer_seconds, 1.0, peak=peak)


def tracing(bench: Bench) -> Iterator[Result]:
    with Server(bench.ours, "trace") as zmlc:
        zmlc.ask("trace", 10_000)
        large, small = bench.medians(zmlc.case("trace", 10_000), zmlc.case("trace", 1_000))
    yield Row("Trace and lower 10,000 ops", large, "zmlc, 1,000 ops", small, 1 / 12)

    with Server(bench.ours, "compile") as zmlc:
        # It checks each program's result itself.
        zmlc.ask("compile", 100)
        large, small = bench.medians(*(zmlc.case("compile", n) for n in (1000, 100)), rounds=5)
    yield Row("Compile 1,000 parallel MLPs", large, "zmlc, 100 MLPs", small, 1 / 12)
