"""Running zmlc, timing PyTorch at its best, and printing rows."""

import dataclasses
import json
import os
import pathlib
import subprocess
import time
from collections.abc import Callable
from typing import Any

import torch

DEVICE = "cpu" if os.environ.get("ZMLC_PLATFORM") == "cpu" else "cuda"


@dataclasses.dataclass
class Run:
    program: str
    folder: pathlib.Path
    is_small: bool

    def zmlc(self, *arguments: object) -> Any:  # noqa: ANN401
        """What the command prints as JSON, if it was asked to."""
        words = [self.program, *map(str, arguments)]
        printed = subprocess.run(words, check=True, stdout=subprocess.PIPE).stdout
        return json.loads(printed) if "--json" in words else None


def median_seconds(work: Callable[[], object], rounds: int) -> float:
    """The first round is left out."""
    samples = []
    for _ in range(1 + rounds):
        start = time.perf_counter()
        work()
        if DEVICE == "cuda":
            torch.cuda.synchronize()
        samples.append(time.perf_counter() - start)
    return sorted(samples[1:])[rounds // 2]


def compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """For each of its shapes apart. On the CPU these checks only show that they work."""
    return torch.compile(function, dynamic=False) if DEVICE == "cuda" else function


def graphed_seconds(work: Callable[[], object]) -> float:
    """Of `work` as one CUDA graph."""
    if DEVICE == "cpu":
        return median_seconds(work, 3)
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    with torch.cuda.stream(stream):
        median_seconds(work, 1)
    with torch.cuda.graph(graph):
        work()
    return median_seconds(graph.replay, 15)


def row(work: str, ours: float, theirs: float | None, tokens: int | None = None) -> None:
    """From seconds. With a count of `tokens`, it shows their rate."""

    def shown(seconds: float) -> str:
        return f"{tokens / seconds:,.0f} tokens/s" if tokens else f"{1e3 * seconds:,.2f} ms"

    peer = f"{shown(theirs)} | {theirs / ours:.2f}x" if theirs else " | "
    print(f"| {work} | {shown(ours)} | {peer} |", flush=True)
