"""JAX's side of the benchmarks. It speaks the protocol of src/protocol.rs.

With --first-result it classifies one image and exits, as `zmlc run` does. With --load INDEX it
times loading a sharded checkpoint and exits. With --export NAME STEM it writes one of the models of
jax_models.py for zmlc, and with --model NAME it serves that model.
"""

import json
import pathlib
import sys
import time
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from safetensors.numpy import load_file, save_file

from jax_models import MODELS, draw

WINDOW = 0.25


def mnist(weights: dict[str, jax.Array], image: jax.Array) -> jax.Array:
    x = image.reshape(*image.shape[:-2], 784).astype(jnp.float32)
    for layer in ("fc1", "fc2"):
        x = jnp.einsum("...d,od->...o", x, weights[f"{layer}.weight"])
        x = jnp.maximum(x + weights[f"{layer}.bias"], 0)
    return x.argmax(-1).astype(jnp.uint8)


def measure(function: Callable[..., jax.Array], *args: object) -> float:
    start, calls = time.perf_counter(), 0
    while time.perf_counter() - start < WINDOW:
        batch = 1 + calls // 8
        for _ in range(batch):
            function(*args).block_until_ready()
        calls += batch
    return (time.perf_counter() - start) / calls


def load(index: pathlib.Path) -> None:
    jax.device_put(0).block_until_ready()
    start, params = time.perf_counter(), {}
    for shard in sorted(set(json.loads(index.read_text())["weight_map"].values())):
        params.update(jax.device_put(load_file(index.parent / shard)))
    jax.block_until_ready(params)
    seconds = time.perf_counter() - start
    result = [float(np.asarray(params[name]).flat[-1]) for name in sorted(params)]
    print(json.dumps({"seconds": seconds, "result": result}))


def export(name: str, stem: str) -> None:
    weights, x = draw(name)
    exported = jax.export.export(jax.jit(MODELS[name][0]), platforms=["cpu"])(weights, x)
    pathlib.Path(f"{stem}.mlir").write_text(exported.mlir_module())
    pathlib.Path(f"{stem}.json").write_text(json.dumps([*sorted(weights), "x"]))
    save_file(weights, f"{stem}.safetensors")
    save_file({"x": x}, f"{stem}-input.safetensors")


def serve(name: str) -> None:
    """Its input stays on the device, which spares JAX the copies that zmlc's side makes."""
    function, args = jax.jit(MODELS[name][0]), jax.device_put(draw(name))
    result = np.asarray(function(*args), dtype=np.float64).ravel().tolist()
    for line in sys.stdin:
        is_timed = line.strip() == "time"
        answer = {"seconds": measure(function, *args)} if is_timed else {"result": result}
        print(json.dumps(answer), flush=True)


def main() -> None:
    if sys.argv[1:2] == ["--export"]:
        return export(*sys.argv[2:])
    if sys.argv[1:2] == ["--model"]:
        return serve(sys.argv[2])
    if sys.argv[1:2] == ["--load"]:
        return load(pathlib.Path(sys.argv[2]))
    weights = jax.device_put(load_file("weights.safetensors"))
    classify = jax.jit(mnist)
    if "--first-result" in sys.argv:
        print(classify(weights, load_file("image.safetensors")["arg0"]), flush=True)
        return
    inputs = jax.device_put(load_file("inputs.safetensors"))
    tiny = jax.jit(lambda x: x + 1)
    for line in sys.stdin:
        case = line.strip()
        function = tiny if case == "tiny" else classify
        args = (inputs[case],) if case == "tiny" else (weights, inputs[case])
        result = np.asarray(function(*args), dtype=np.float64).ravel().tolist()
        print(json.dumps({"seconds": measure(function, *args), "result": result}), flush=True)


if __name__ == "__main__":
    main()
