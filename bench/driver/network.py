"""An artifact beside the same network in ONNX Runtime."""

import contextlib
import pathlib
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
from safetensors.numpy import load_file, save_file

from driver.onnx_file import Graph, operations
from driver.peak import beside_peak
from driver.report import Row
from driver.sides import BENCH, Bench, Server, require_close

TOLERANCE = 1e-4


@contextlib.contextmanager
def both_sides(
    bench: Bench, artifact: pathlib.Path, onnx: pathlib.Path
) -> Iterator[tuple[Server, Server]]:
    with (
        Server(bench.ours, "network", artifact) as zmlc,
        Server(sys.executable, BENCH / "onnx_peer.py", onnx, bench.threads) as peer,
    ):
        yield zmlc, peer


@dataclass
class Case:
    """One row: a file with the inputs of both sides, and the operations that they take."""

    work: str
    inputs: pathlib.Path
    operations: int
    goal: float
    aim: float | None

    def timed(self, bench: Bench, zmlc: Server, peer: Server) -> Row:
        """Compare the results first."""
        # ONNX Runtime has no setting that holds it to a level.
        theirs = None if bench.held else peer.case("time", self.inputs)
        ours, other, peak = beside_peak(
            bench, zmlc.case("time", self.inputs), theirs, self.operations, rounds=9
        )
        return Row(self.work, ours, "ONNX Runtime", other, self.goal, aim=self.aim, peak=peak)


@dataclass
class Network:
    """A network that is built here for ONNX Runtime, for one shape of its one input."""

    name: str
    weights: pathlib.Path
    forward: Callable[[Graph, str], str]
    input_name: str
    shape: tuple[int, ...]

    def onnx(self) -> pathlib.Path:
        """Later runs reuse the file."""
        path = pathlib.Path(f"{self.name}.onnx")
        if not path.exists():
            graph = Graph(load_file(self.weights), self.input_name, self.shape)
            graph.write(self.forward(graph, self.input_name), path)
        return path

    def inputs(self) -> pathlib.Path:
        path = pathlib.Path(f"{self.name}-input.safetensors")
        values = np.random.default_rng(1).standard_normal(self.shape, np.float32)
        save_file({self.input_name: values}, path)
        return path

    def beside(
        self, bench: Bench, artifact: pathlib.Path, work: str, goal: float, aim: float | None = None
    ) -> Row:
        onnx, inputs = self.onnx(), self.inputs()
        with both_sides(bench, artifact, onnx) as sides:
            got, expected = (side.ask("result", inputs)["result"] for side in sides)
            require_close(work, got, expected, TOLERANCE)
            return Case(work, inputs, operations(onnx), goal, aim).timed(bench, *sides)
