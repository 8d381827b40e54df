"""Measures zmlc beside its peers, alternating the sides, and writes a table and JSON.

Usage: run.py RELEASE_DIR OUT_DIR. It exits with 1 if the sides disagree or a goal is missed.
"""

import json
import os
import pathlib
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import asdict, dataclass

import numpy as np
from safetensors.numpy import save_file

HERE = pathlib.Path(__file__).resolve().parent
ROUNDS = 15
MEMORY_GOAL = 1.1

# Seconds, and what was computed.
Sample = tuple[float, list[float]]


@dataclass
class Row:
    work: str
    peer: str
    seconds: float
    peer_seconds: float
    ratio: float
    goal: float


class Server:
    """A process that runs a named case for each line that it reads."""

    def __init__(self, *command: str | pathlib.Path) -> None:
        pipe = subprocess.PIPE
        self.process = subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True)

    def case(self, name: str) -> Callable[[], Sample]:
        def sample() -> Sample:
            assert self.process.stdin and self.process.stdout
            print(name, file=self.process.stdin, flush=True)
            answer = json.loads(self.process.stdout.readline())
            return answer["seconds"], answer["result"]

        return sample

    def close(self) -> None:
        self.process.communicate()


def first_line(*command: str | pathlib.Path) -> Callable[[], Sample]:
    """From starting a process to the number that ends its first line of output."""

    def sample() -> Sample:
        start = time.perf_counter()
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
            assert process.stdout
            line = process.stdout.readline()
            return time.perf_counter() - start, [float(line.split()[-1])]

    return sample


def compare(
    work: str,
    peer: str,
    goal: float,
    ours: Callable[[], Sample],
    theirs: Callable[[], Sample],
    rounds: int = ROUNDS,
) -> Row:
    if ours()[1] != theirs()[1]:
        sys.exit(f"{work}: zmlc and {peer} give different results")
    pairs = [(ours()[0], theirs()[0]) for _ in range(rounds)]
    seconds, peer_seconds = (statistics.median(side) for side in zip(*pairs, strict=True))
    return Row(work, peer, seconds, peer_seconds, peer_seconds / seconds, goal)


def write_inputs() -> None:
    rng = np.random.default_rng(0)
    shapes = {
        "fc1.weight": (500, 784),
        "fc1.bias": (500,),
        "fc2.weight": (10, 500),
        "fc2.bias": (10,),
    }
    weights = {name: rng.standard_normal(shape, np.float32) for name, shape in shapes.items()}
    images = rng.integers(0, 256, (1000, 28, 28), np.uint8)
    tiny = np.arange(4, dtype=np.float32)
    save_file(weights, "weights.safetensors")
    save_file({"tiny": tiny, "one": images[0], "batch": images}, "inputs.safetensors")
    save_file({"arg0": images[0]}, "image.safetensors")


def checkpoint_rows(release: pathlib.Path) -> tuple[Row, float]:
    """Loads 2 GiB in four shards. Also gives zmlc's peak private memory over the weights' size."""
    peaks: list[int] = []
    shards: dict[str, str] = {}

    def once(*command: str | pathlib.Path) -> Sample:
        answer = json.loads(subprocess.check_output([*command, "--load", index]))
        peaks.append(answer.get("private_bytes", 0))
        return answer["seconds"], answer["result"]

    with tempfile.TemporaryDirectory(dir=".") as folder:
        index = pathlib.Path(folder, "index.json")
        for shard in range(4):
            numbers = range(16 * shard, 16 * shard + 16)
            tensors = {f"layer{n:02}": np.full((4096, 2048), n, np.float32) for n in numbers}
            path = index.with_name(f"{shard}.safetensors")
            # Like most real files, these must not be aligned, or zmlc would have nothing to copy.
            for padding in ("", "12345678"):
                save_file(tensors, path, metadata={"padding": padding})
                if path.stat().st_size % 64:
                    break
            shards |= dict.fromkeys(tensors, path.name)
        index.write_text(json.dumps({"weight_map": shards}))
        os.sync()
        row = compare(
            "Load a 2 GiB sharded checkpoint",
            "safetensors and JAX",
            1.0,
            lambda: once(release / "zmlc-bench"),
            lambda: once(sys.executable, HERE / "jax_peer.py"),
            rounds=5,
        )
    return row, max(peaks) / 2**31


def duration(seconds: float) -> str:
    return f"{seconds * 1e6:.1f} µs" if seconds < 1e-3 else f"{seconds * 1e3:.1f} ms"


def table(rows: list[Row]) -> str:
    lines = ["| Work | zmlc | Peer | Its time | Speed ratio | Goal |", "|---|---|---|---|---|---|"]
    for row in rows:
        goal = f"{row.goal:.3g}x" + ("" if row.ratio >= row.goal else " (missed)")
        times = f"{duration(row.seconds)} | {row.peer} | {duration(row.peer_seconds)}"
        lines.append(f"| {row.work} | {times} | {row.ratio:.3g}x | {goal} |")
    return "\n".join(lines) + "\n"


def main() -> None:
    release, out = (pathlib.Path(arg).resolve() for arg in sys.argv[1:])
    out.mkdir(parents=True, exist_ok=True)
    os.chdir(out)
    threads = os.environ.get("ZMLC_THREADS") or str(len(os.sched_getaffinity(0)))
    os.environ.update(ZMLC_THREADS=threads, PJRT_NPROC=threads)
    os.environ.update(ZMLC_PLATFORM="cpu", JAX_PLATFORMS="cpu")
    write_inputs()

    zmlc, jax = Server(release / "zmlc-bench"), Server(sys.executable, HERE / "jax_peer.py")
    calls = [
        ("tiny", "Call that adds 1 to 4 floats", 3.0),
        ("one", "MNIST, batch 1", 1.0),
        ("batch", "MNIST, batch 1,000", 1 / 1.1),
    ]
    rows = [compare(work, "JAX", goal, zmlc.case(c), jax.case(c)) for c, work, goal in calls]
    large, small = zmlc.case("trace_large"), zmlc.case("trace_small")
    scaling = compare("Trace and lower 10,000 ops", "zmlc, 1,000 ops", 1 / 12, large, small)
    zmlc.close()
    jax.close()

    run = ("run", "bench.zmlc", "--entry", "one", "--input", "image.safetensors", "--strict")
    ours = first_line(release / "zmlc", *run)
    theirs = first_line(sys.executable, HERE / "jax_peer.py", "--first-result")
    rows.append(compare("Process start to first MNIST result", "JAX", 10.0, ours, theirs))
    loading, memory = checkpoint_rows(release)
    rows += [loading, scaling]

    report = {"threads": int(threads), "load_memory": memory, "rows": [asdict(r) for r in rows]}
    text = f"{table(rows)}\nPrivate memory while loading peaks at {memory:.3f} times the weights"
    text += f" (goal: below {MEMORY_GOAL}).\n"
    pathlib.Path("results.json").write_text(json.dumps(report, indent=2) + "\n")
    pathlib.Path("results.md").write_text(text)
    print(text, end="")
    sys.exit(memory >= MEMORY_GOAL or any(row.ratio < row.goal for row in rows))


if __name__ == "__main__":
    main()
