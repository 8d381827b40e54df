"""Measures zmlc beside its peers, alternating the sides, and writes results.md and results.json.

It exits with 1 if the sides disagree or a goal is missed.
"""

import argparse
import os
import pathlib
import sys
import time

from driver import (
    add,
    bindings,
    calls,
    chain,
    checkpoint,
    contention,
    cores,
    embedding,
    experts,
    families,
    hybrids,
    imported,
    language,
    levels,
    lifted,
    mobilenet,
    ranges,
    report,
    resnet,
    serving,
    speculation,
    speech,
    whisper,
    zoo,
)
from driver.sides import Bench

GROUPS = {
    "calls": calls.calls,
    "mnist": calls.mnist,
    "load": checkpoint.load,
    "trace": calls.tracing,
    "decode": language.decode,
    "prefill": language.prefill,
    "far": language.far,
    "k-quants": language.k_quants,
    "experts": experts.experts,
    "hybrids": hybrids.hybrids,
    "formats": hybrids.formats,
    "families": families.families,
    "serve": serving.serve,
    "start": language.start,
    "chain": chain.chain,
    "resnet": resnet.resnet,
    "mobilenet": mobilenet.mobilenet,
    "minilm": embedding.minilm,
    "lines": embedding.lines,
    "whisper": whisper.whisper,
    "transcribe": speech.transcribe,
    "long-speech": speech.long_speech,
    "jax": lifted.lifted,
    "onnx": imported.exports,
    "onnx-minilm": imported.minilm,
    "onnx-start": imported.start,
    "onnx-compile": imported.compiling,
    "zoo": zoo.zoo,
    "int8": zoo.int8,
    "ranges": ranges.ranges,
    "cores": cores.cores,
    "bindings": bindings.bindings,
    "add": add.add,
    "quality": language.quality,
    "memory": language.memory,
    "context": language.context,
    "speculation": speculation.speculation,
    "widths": speculation.widths,
    "threads": speculation.threads,
    "busy": contention.busy,
    "neighbours": contention.neighbours,
}
# These are measured at the lower levels too.
HELD_GROUPS = ("mnist", "decode", "prefill", "resnet", "mobilenet", "minilm", "whisper")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("release", type=pathlib.Path, help="the folder of zmlc and zmlc-bench")
    parser.add_argument("peer", type=pathlib.Path, help="the program built from bench/llama")
    parser.add_argument("out", type=pathlib.Path, help="the folder for models and results")
    parser.add_argument("groups", nargs="*", help=f"all by default: {', '.join(GROUPS)}")
    parser.add_argument("--rounds", type=int, help="samples of each side, for every row")
    parser.add_argument(
        "--levels",
        default="",
        help=f"all that the machine has by default: best, {', '.join(levels.LEVELS)}",
    )
    parser.add_argument("--avx2-peer", type=pathlib.Path, help="the peer, built for x86-64-v3")
    parser.add_argument("--torch", type=pathlib.Path, required=True, help="a Python with PyTorch")
    args = parser.parse_intermixed_args()
    names = [name for group in args.groups for name in group.split(",")] or list(GROUPS)
    if unknown := [name for name in names if name not in GROUPS]:
        parser.error(f"there is no group {unknown[0]}; choose from {', '.join(GROUPS)}")
    if args.rounds is not None and args.rounds < 1:
        parser.error("--rounds must be at least 1")

    threads = os.environ.get("ZMLC_THREADS") or str(len(os.sched_getaffinity(0)))
    os.environ.update(ZMLC_THREADS=threads, PJRT_NPROC=threads)
    os.environ.update(ZMLC_PLATFORM="cpu", JAX_PLATFORMS="cpu", ORT_DISABLE_TELEMETRY="1")
    avx2_peer = args.avx2_peer.resolve() if args.avx2_peer else None
    # Resolving the Python's link would leave its environment.
    programs = args.release.resolve(), args.peer.resolve(), avx2_peer, args.torch.absolute()
    bench = Bench(*programs, int(threads), args.rounds)
    args.out.mkdir(parents=True, exist_ok=True)
    os.chdir(args.out)

    plan = [
        (level, groups)
        for level in levels.choose(bench, args.levels.replace(",", " ").split())
        if (groups := [name for name in names if name in HELD_GROUPS or not level.held])
    ]
    if not plan:
        parser.error(f"below the best level, the groups are {', '.join(HELD_GROUPS)}")

    machine = report.machine(bench)
    sections: list[report.Section] = []
    for bench, groups in plan:
        levels.enter(bench)
        sections.append(report.Section(bench.level, bench.held, []))
        for name in groups:
            start = time.perf_counter()
            sections[-1].results += GROUPS[name](bench)
            seconds = time.perf_counter() - start
            print(f"measured {name} at {bench.level} in {seconds:.0f} s", file=sys.stderr)
            # After each group, so that a later failure does not lose its figures.
            text = report.write(machine, sections)
    print(text, end="")
    sys.exit(not all(result.met for section in sections for result in section.results))


if __name__ == "__main__":
    main()
