"""A 64-vector through 2,000 small Q4_0 matrices, beside ggml: the cost of a node."""

import pathlib
from collections.abc import Iterator

import gguf
import numpy as np

from driver.gguf_file import writing
from driver.report import Result, Row, figure
from driver.sides import Bench, Server, require_close

PAIRS, NARROW, WIDE = 1000, 64, 128
Q4_0 = gguf.GGMLQuantizationType.Q4_0

# A side may round each node's input to 8 bits, an error of about 0.5% that adds up over 2,000
# nodes to about 0.25 of the result's length. An unrelated vector of that length is 1.4 away.
TOLERANCE = 0.6


def write_weights(path: pathlib.Path, stacked: pathlib.Path) -> np.ndarray:
    """Writes a tensor for each node, and two stacks of them. Gives the result without rounding."""
    rng = np.random.default_rng(0)

    def orthonormal(rows: int) -> np.ndarray:
        return np.linalg.qr(rng.standard_normal((rows, NARROW)))[0]

    stacks: dict[str, list[np.ndarray]] = {"up": [], "down": []}
    x = first = rng.standard_normal(NARROW).astype(np.float32)
    with writing(path, "chain") as writer:
        writer.add_tensor("input", x)
        length = np.linalg.norm(x)
        for n in range(PAIRS):
            up = orthonormal(WIDE)
            # The pair is a rotation. Quantizing stretches it a little, which would compound, so
            # each matrix is scaled to bring the vector back to its first length.
            for name, matrix in (("up", up), ("down", orthonormal(NARROW) @ up.T)):
                scaled = matrix * (length / np.linalg.norm(x))
                blocks = gguf.quantize(np.ascontiguousarray(scaled, np.float32), Q4_0)
                writer.add_tensor(f"{name}.{n}.weight", blocks, raw_dtype=Q4_0)
                stacks[name].append(blocks)
                x = gguf.dequantize(blocks, Q4_0) @ x
    with writing(stacked, "chain") as writer:
        writer.add_tensor("input", first)
        for name, layers in stacks.items():
            writer.add_tensor(name, np.stack(layers), raw_dtype=Q4_0)
    return x


def chain(bench: Bench) -> Iterator[Result]:
    weights, stacked = pathlib.Path("chain.gguf"), pathlib.Path("chain-stacked.gguf")
    exact = write_weights(weights, stacked)
    for threads, work in ((1, "Q4_0 chain, 1 thread"), (2, "Q4_0 chain, 2 threads")):
        count = str(threads)
        with (
            Server(bench.ours, "chain", weights, ZMLC_THREADS=count) as zmlc,
            Server(bench.ours, "chain", stacked, ZMLC_THREADS=count) as stacks,
            Server(bench.peer, "chain", weights, threads, "plain") as plain,
            Server(bench.peer, "chain", weights, threads, "repacked") as repacked,
        ):
            servers = {"zmlc": zmlc, "stacked": stacks, "plain": plain, "repacked": repacked}
            for name, server in servers.items():
                result = server.ask("chain")["result"]
                require_close(f"{work}, {name} and NumPy", result, exact, TOLERANCE)
            cases = (server.case("chain") for server in servers.values())
            separate, together, *theirs = bench.medians(*cases, rounds=7)
        (fast, best), (slow, other) = sorted(zip(theirs, ("plain", "repacked"), strict=True))
        peer = f"ggml, {best} ({other}: {figure(slow, 'node')})"
        yield Row(f"{work}, a weight for each node", separate, peer, fast, 1.0, "node")
        yield Row(f"{work}, only zmlc's weights stacked", together, peer, fast, 2.0, "node")
