"""The x86 levels of zmlc's kernels, and holding the sides to one."""

import dataclasses
import json
import os
import sys

from driver.models import tiny_artifact
from driver.sides import Bench, run

# Lowest first. Each is a value of ZMLC_KERNEL_ISA.
VECTOR_BITS = {"avx2": 256, "avx512bw": 512, "avx512": 512, "amx": 512}
LEVELS = list(VECTOR_BITS)


def level_in_use(bench: Bench) -> str:
    artifact, _ = tiny_artifact(bench)
    return json.loads(run(bench.zmlc, "bench", artifact, "--runs", 1, "--json"))["kernels"]


def choose(bench: Bench, names: list[str]) -> list[Bench]:
    """A bench for each of these levels, or for each that this machine has, from the best down."""
    os.environ.pop("ZMLC_KERNEL_ISA", None)
    if (best := level_in_use(bench)) not in LEVELS:
        sys.exit(f"zmlc's kernels are {best} here, and the benchmarks need at least {LEVELS[0]}")
    available = LEVELS[LEVELS.index(best) :: -1]
    wanted = [best if name == "best" else name for name in names] or available
    if absent := [level for level in wanted if level not in available]:
        sys.exit(f"this machine has no level {absent[0]}; choose from best, {', '.join(available)}")
    return [
        dataclasses.replace(bench, level=level, held=level != best)
        for level in available
        if level in wanted
    ]


def enter(bench: Bench) -> None:
    """Holds the processes that start from now on to the bench's level."""
    os.environ["ZMLC_KERNEL_ISA"] = bench.level
    if (level := level_in_use(bench)) != bench.level:
        sys.exit(f"zmlc was held to {bench.level}, but uses {level}")
    if bench.held and bench.llama:
        features = json.loads(run(bench.llama, "versions"))["system_info"]
        if "AVX512" in features or "VNNI" in features:
            sys.exit(f"{bench.llama} is not held to {bench.level}: {features}")
