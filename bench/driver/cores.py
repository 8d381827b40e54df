"""A model of the zoo's speed on many cores, from the time of each task on one."""

import heapq
import pathlib
import statistics
from collections.abc import Iterator

from driver.models import compiled
from driver.report import Cores, Result
from driver.sides import Answer, Bench, Server
from driver.zoo import FOLDER, exported, write_inputs

WORKERS = (2, 16, 64)
# What offering a job and waiting for its end is taken to cost, for each doubling of its threads.
HAND_OVER = 1e-6


def span(threads: int, tasks: list[float]) -> float:
    """Of a job, in which the first thread that is free takes the next task."""
    ends = [0.0] * threads
    for task in tasks:
        heapq.heapreplace(ends, ends[0] + task)
    return max(ends) + HAND_OVER * (threads - 1).bit_length()


def serial(call: Answer) -> float:
    return float(call["seconds"] - sum(sum(tasks) for _, tasks in call["jobs"]))


def rehearsed(bench: Bench, artifact: pathlib.Path, inputs: pathlib.Path, threads: int) -> Answer:
    """The quickest of some calls whose jobs are cut for so many threads, but run on one."""
    with Server(bench.ours, "network", artifact, threads) as zmlc:
        return min((zmlc.ask("rehearse", inputs) for _ in range(4)), key=lambda it: it["seconds"])


def cores(bench: Bench) -> Iterator[Result]:
    for name, entry in exported(bench).items():
        artifact = compiled(
            bench, FOLDER / name / "model.onnx", "cores-" + name, "--dim", "batch=1"
        )
        inputs = write_inputs(entry, 1)
        calls = [rehearsed(bench, artifact, inputs, threads) for threads in WORKERS]
        artifact.unlink()
        times = [serial(it) + sum(span(*job) for job in it["jobs"]) for it in calls]
        tasks = [task for _, own in calls[1]["jobs"] for task in own]
        yield Cores(
            entry.title,
            serial(calls[1]) / calls[1]["seconds"],
            len(calls[1]["jobs"]),
            statistics.median(tasks or [0.0]),
            [calls[0]["seconds"] / time for time in times],
        )
