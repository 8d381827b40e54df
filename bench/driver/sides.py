"""Starting the sides of a comparison, and sampling them in turn."""

import json
import os
import pathlib
import re
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

BENCH = pathlib.Path(__file__).resolve().parent.parent

Word = str | int | pathlib.Path
# A timed case's answer has `seconds`, and `result` if it computes something.
Answer = dict[str, Any]
Side = Callable[[], Answer]


@dataclass(frozen=True)
class Bench:
    release: pathlib.Path
    peer: pathlib.Path
    # The same program, built for AVX2 and no more.
    avx2_peer: pathlib.Path | None
    # A Python that has PyTorch.
    torch: pathlib.Path
    threads: int
    # Overrides each row's own number of rounds.
    rounds: int | None
    # The level of zmlc's kernels, and whether the machine has a better one. They do not count in
    # comparisons, so that the levels share what is cached for a bench.
    level: str = field(default="", compare=False)
    held: bool = field(default=False, compare=False)

    @property
    def zmlc(self) -> pathlib.Path:
        return self.release / "zmlc"

    @property
    def ours(self) -> pathlib.Path:
        return self.release / "zmlc-bench"

    @property
    def llama(self) -> pathlib.Path | None:
        """The build of llama.cpp that is zmlc's equal at this level, if there is one."""
        if not self.held:
            return self.peer
        return self.avx2_peer if self.level == "avx2" else None

    def medians(self, *sides: Side, rounds: int = 15) -> list[float]:
        """Each side's median seconds, over rounds in which they take turns. Warm them up first."""
        samples = [[side()["seconds"] for side in sides] for _ in range(self.rounds or rounds)]
        return [statistics.median(side) for side in zip(*samples, strict=True)]

    def versus(
        self, ours: Side, theirs: Side | None, *others: Side, rounds: int
    ) -> tuple[float, float | None, list[float]]:
        """Like `medians`, where the peer sits out if it cannot be held to this level."""
        if theirs is None:
            seconds, *rest = self.medians(ours, *others, rounds=rounds)
            return seconds, None, rest
        seconds, peer_seconds, *rest = self.medians(ours, theirs, *others, rounds=rounds)
        return seconds, peer_seconds, rest


def start(*command: Word, **options: Any) -> subprocess.Popen[bytes]:  # noqa: ANN401
    return subprocess.Popen([str(word) for word in command], stdout=subprocess.PIPE, **options)


def finish(process: subprocess.Popen[bytes]) -> bytes:
    """The rest of a process's output. Its failure ends the run."""
    output = process.communicate()[0]
    if process.returncode:
        sys.exit(f"{process.args!r} failed with status {process.returncode}")
    return output


def run(*command: Word) -> bytes:
    return finish(start(*command))


def high_water(process: subprocess.Popen[bytes]) -> int:
    """The most bytes that it has had resident, or 0 if it is ending."""
    status = pathlib.Path(f"/proc/{process.pid}/status").read_text()
    return sum(1024 * int(size) for size in re.findall(r"VmHWM:\s*(\d+)", status))


def peak_resident(*command: Word) -> tuple[int, bytes]:
    """The most bytes that a command has resident, and its output, which must fit in a pipe."""
    process, peaks = start(*command), []
    # The peak that `wait4` reports would start from this process's own.
    while process.poll() is None:
        peaks.append(high_water(process))
        time.sleep(0.002)
    output = finish(process)
    return max(peaks), output


class Server:
    """A process that runs a named case for each line that it reads."""

    def __init__(self, *command: Word, **variables: str) -> None:
        self.process = start(*command, stdin=subprocess.PIPE, env=os.environ | variables)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.process.kill()
        self.process.wait()

    def ask(self, *words: Word) -> Answer:
        assert self.process.stdin and self.process.stdout
        self.process.stdin.write(" ".join(map(str, words)).encode() + b"\n")
        self.process.stdin.flush()
        line = self.process.stdout.readline()
        if not line:
            sys.exit(f"{self.process.args!r} gave no answer to `{words[0]}`")
        self.wait_until_asleep()
        return json.loads(line)

    def case(self, *words: Word) -> Side:
        return lambda: self.ask(*words)

    def wait_until_asleep(self) -> None:
        """Thread pools spin for a while after their work, which would slow the next side."""
        deadline, quiet_looks = time.monotonic() + 10, 0
        while quiet_looks < 3:
            if time.monotonic() > deadline:
                sys.exit(f"{self.process.args!r} keeps a core busy while it has no work")
            time.sleep(0.005)
            threads = pathlib.Path(f"/proc/{self.process.pid}/task").iterdir()
            quiet_looks = 0 if any(map(is_running, threads)) else quiet_looks + 1


def is_running(thread: pathlib.Path) -> bool:
    try:
        return (thread / "stat").read_text().rpartition(")")[2].split()[0] == "R"
    except (FileNotFoundError, ProcessLookupError):
        return False


def first_output(*command: Word) -> Side:
    """From starting a process to the first byte that it prints. The result is its last word."""

    def sample() -> Answer:
        begin = time.perf_counter()
        process = start(*command, bufsize=0)
        assert process.stdout
        first = process.stdout.read(1)
        seconds = time.perf_counter() - begin
        return {"seconds": seconds, "result": (first + finish(process)).split()[-1]}

    return sample


def require_equal(work: str, ours: Side, theirs: Side) -> None:
    left, right = ours()["result"], theirs()["result"]
    if left != right:
        sys.exit(f"{work}: the results differ\n  zmlc: {left!r:.200}\n  peer: {right!r:.200}")


def distance(got: ArrayLike, expected: ArrayLike) -> float:
    """Between two vectors, as a share of the expected length."""
    # A float that is not finite arrives as null, which becomes NaN here and fails any comparison.
    left, right = np.asarray(got, np.float64), np.asarray(expected, np.float64)
    return float(np.linalg.norm(left - right) / np.linalg.norm(right))


def require_close(work: str, got: ArrayLike, expected: ArrayLike, tolerance: float) -> None:
    if not (gap := distance(got, expected)) <= tolerance:
        sys.exit(
            f"{work}: the results differ by {gap:.3g} of their length, more than {tolerance}"
            f"\n  got:      {np.asarray(got)[:6]}\n  expected: {np.asarray(expected)[:6]}"
        )


def chosen(names: Iterable[str]) -> list[str]:
    """All, unless ZOO names some."""
    return [it for it in names if it in (os.environ.get("ZOO", "").split() or [it])]
