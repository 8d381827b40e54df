"""The cases of src/network.rs, for a side that is in Python."""

import json
import sys
import time
from collections.abc import Callable
from typing import Any

from numpy.typing import NDArray
from safetensors.numpy import load_file

WINDOW = 0.25

Arrays = dict[str, NDArray[Any]]


def measure(call: Callable[[], object]) -> float:
    """The mean seconds over one window."""
    start, calls = time.perf_counter(), 0
    while time.perf_counter() - start < WINDOW:
        call()
        calls += 1
    return (time.perf_counter() - start) / calls


def serve(names: list[str], calling: Callable[[Arrays], Callable[[], NDArray[Any]]]) -> None:
    """`calling` makes the call for the inputs with these names."""
    for line in sys.stdin:
        case, file = line.split()
        arrays = load_file(file)
        call = calling({name: arrays[name] for name in names})
        if case in ("result", "sample"):
            # ONNX Runtime warms up in two runs: one plans the memory, and one allocates it.
            call()
            values = call().ravel()
            # A sample is evenly spread, with an odd step so that it meets every channel.
            step = len(values) // 50_000 | 1 if case == "sample" else 1
            answer: dict[str, object] = {"result": values[::step].tolist()}
        elif case == "time":
            answer = {"seconds": measure(call)}
        else:
            sys.exit(f"unknown case {case}")
        print(json.dumps(answer), flush=True)
