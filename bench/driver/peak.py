"""Timing compute-bound work beside the processor's peak rate."""

from driver.levels import VECTOR_BITS
from driver.report import Peak
from driver.sides import Bench, Server, Side


def beside_peak(
    bench: Bench, ours: Side, theirs: Side | None, operations: float, rounds: int
) -> tuple[float, float | None, Peak]:
    """Each side's seconds, and the peak of the same rounds at the vector width of zmlc's level."""
    with Server(bench.peer, "peak", VECTOR_BITS[bench.level], bench.threads) as loop:
        loop.ask("peak")
        seconds, peer_seconds, (each,) = bench.versus(
            ours, theirs, loop.case("peak"), rounds=rounds
        )
    return seconds, peer_seconds, Peak(operations, 1 / each)
