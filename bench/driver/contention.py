"""Decoding when the cores are wanted by others: by more callers, or by other programs."""

import contextlib
import sys
from collections.abc import Iterator

from driver.language import COUNTING, both_sides, decoders
from driver.models import smollm2_artifact
from driver.report import Result, Row
from driver.sides import Answer, Bench, Server, Side, start

CALLERS, TOKENS = 8, 64


def crowd(bench: Bench) -> Iterator[Result]:
    work = f"Decode by {CALLERS} callers at once, Q4_0"
    with Server(bench.ours, "crowd", smollm2_artifact(bench, "Q4_0"), COUNTING) as zmlc:
        many, one = (zmlc.case("generate", callers, TOKENS) for callers in (CALLERS, 1))
        if many()["result"] != CALLERS * one()["result"]:
            sys.exit(f"{work}: a caller's tokens differ from those of one that is alone")
        together, alone = bench.medians(many, one, rounds=5)
    yield Row(work, together, "zmlc, one caller", alone, 0.8, "token")


@contextlib.contextmanager
def spinning(count: int) -> Iterator[None]:
    """Keeps `count` other processes busy."""
    spinners = [start(sys.executable, "-c", "print(flush=True)\nwhile 1: 0") for _ in range(count)]
    try:
        for spinner in spinners:
            assert spinner.stdout
            spinner.stdout.readline()
        yield
    finally:
        for spinner in spinners:
            spinner.kill()
            spinner.wait()


def busy(bench: Bench) -> Iterator[Result]:
    def hindered(side: Side) -> Side:
        def sample() -> Answer:
            with spinning(bench.threads):
                return side()

        return sample

    work = "Decode beside a busy process for each thread, Q4_0"
    with both_sides(bench, "Q4_0", "decode") as (zmlc, llama):
        idle, peer = decoders(work, zmlc, llama, TOKENS)
        ours, theirs, alone = bench.medians(hindered(idle), hindered(peer), idle, rounds=5)
    yield Row(work, ours, "llama.cpp", theirs, 1.0, "token")
    # Half of each core is its fair share.
    yield Row(work, ours, "zmlc, alone", alone, 1 / 3, "token")
