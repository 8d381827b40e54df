"""Timing compute-bound work beside the processor's peak rate."""

import contextlib
from collections.abc import Iterator

from driver.levels import VECTOR_BITS
from driver.report import Peak
from driver.sides import Bench, Server, Side


@contextlib.contextmanager
def peak_loop(bench: Bench) -> Iterator[Side]:
    """It gives the seconds of one operation."""
    with Server(bench.peer, "peak", VECTOR_BITS[bench.level], bench.threads) as loop:
        loop.ask("peak")
        yield loop.case("peak")


def beside_peak(
    bench: Bench, ours: Side, theirs: Side | None, operations: float, rounds: int
) -> tuple[float, float | None, Peak]:
    """Each side's seconds, and the peak of the same rounds at the vector width of zmlc's level."""
    with peak_loop(bench) as loop:
        seconds, peer_seconds, (each,) = bench.versus(ours, theirs, loop, rounds=rounds)
    return seconds, peer_seconds, Peak(operations, 1 / each)
