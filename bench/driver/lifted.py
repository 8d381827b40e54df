"""The models of jax_models.py, compiled from JAX's exports, beside JAX itself."""

from collections.abc import Iterator

from driver.calls import JAX
from driver.network import TOLERANCE
from driver.report import Result, Row
from driver.sides import Bench, Server, require_close, run

WORK = {
    "depthwise": "Depthwise convolutional net from JAX, batch 1",
    "loop": "8 convolutions in a loop from JAX, 56x56x64",
    "transformer": "Transformer block from JAX, 8x128",
}


def lifted(bench: Bench) -> Iterator[Result]:
    for name, work in WORK.items():
        stem = f"jax-{name}"
        artifact, inputs = f"{stem}.zmlc", f"{stem}-input.safetensors"
        run(*JAX, "--export", name, stem)
        names = ("--weights", f"{stem}.safetensors", "--arg-names", f"{stem}.json")
        run(bench.zmlc, "compile", f"{stem}.mlir", "-o", artifact, *names)
        with Server(bench.ours, "network", artifact) as zmlc, Server(*JAX, "--model", name) as jax:
            got, expected = zmlc.ask("result", inputs)["result"], jax.ask("result")["result"]
            require_close(work, got, expected, TOLERANCE)
            ours, theirs = bench.medians(zmlc.case("time", inputs), jax.case("time"), rounds=9)
        yield Row(work, ours, "JAX", theirs, goal=1.05, aim=1.5)
