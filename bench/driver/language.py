"""SmolLM2 beside llama.cpp, on the same GGUF files and tokens: speed, quality and memory."""

import contextlib
import json
import pathlib
import sys
from collections.abc import Iterator

import numpy as np

from driver.models import (
    SMOLLM2,
    SMOLLM2_LARGE,
    compiled,
    converted,
    download,
    licence_ids,
    smollm2_artifact,
    smollm2_gguf,
)
from driver.peak import beside_peak
from driver.report import Check, Result, Row, Share
from driver.sides import (
    Answer,
    Bench,
    Server,
    Side,
    Word,
    distance,
    first_output,
    peak_resident,
    require_close,
    require_equal,
)

STORAGES = ("Q4_0", "Q8_0", "f16")
DECODE_GOALS = {"Q4_0": 1.25, "Q8_0": 1.1, "f16": 1.1}
SHARE_GOAL, SHARE_AIM = 0.65, 0.85
# Each has a goal and an aim.
PREFILL_GOALS = dict.fromkeys(("Q4_0", "Q8_0", "Q4_K_M", "bf16"), (1.5, 2.5)) | {"f16": (1.25, 2.0)}
DECODE_TOKENS, PREFILL_TOKENS, LARGE_PREFILL_TOKENS, PERPLEXITY_TOKENS = 128, 512, 256, 512
# The model goes on counting, where it would soon end an answer.
COUNTING = "1, 2, 3, 4, 5, 6, 7, 8,"
# Far more than any cache holds.
READ_BYTES = 1 << 30


@contextlib.contextmanager
def both_sides(
    bench: Bench, storage: str, job: str = "language"
) -> Iterator[tuple[Server, Server]]:
    """A llama.cpp that cannot be held to the level still serves to check zmlc's results."""
    peer = bench.llama or bench.peer
    with (
        Server(bench.ours, job, smollm2_artifact(bench, storage)) as zmlc,
        Server(peer, "language", smollm2_gguf(bench, storage), bench.threads) as llama,
    ):
        yield zmlc, llama


def require_greedy(work: str, llama: Server, text: Answer) -> None:
    """Rounding sends two greedy texts apart at the first near tie, so llama.cpp rates zmlc's."""
    scores = llama.ask("score", *text["prompt"], *text["result"])
    gap = np.mean(np.subtract(scores["best"], scores["given"])[len(text["prompt"]) - 1 :])
    if not gap <= 0.05:
        sys.exit(f"{work}: zmlc's tokens average {gap:.3g} nats below llama.cpp's best choices")


def require_same_logits(work: str, one: Server, other: Server, *prompts: list[int]) -> None:
    """Rounding activations to 8 bits moves the logits by about 0.03 of their length.

    It may also change a token's experts at a near tie, so the median of several prompts counts.
    """
    pairs = []
    for ids in prompts:
        both = (np.array(it.ask("prefill", *ids)["result"], np.float64) for it in (one, other))
        # A shift of all logits changes no probability, and would hide their differences.
        pairs.append([it - it.mean() for it in both])
    got, expected = sorted(pairs, key=lambda it: distance(*it))[len(pairs) // 2]
    require_close(work, got, expected, 0.1)


def decoders(
    work: str, zmlc: Server, llama: Server, tokens: int, judge: Server | None = None
) -> tuple[Side, Side]:
    """Both sides' decoding, checked and warmed up."""
    # Counting is too easy to show small errors, so a free text is checked as well.
    require_greedy(work, judge or llama, zmlc.ask("continue", tokens, "The"))
    ours = zmlc.case("decode", tokens, COUNTING)
    text = ours()
    require_greedy(work, judge or llama, text)
    # Both sides time the steps that follow the prompt and its first new token.
    theirs = llama.case("decode", tokens, *text["prompt"], text["result"][0])
    theirs()
    return ours, theirs


def decode(bench: Bench) -> Iterator[Result]:
    with Server(bench.peer, "read", READ_BYTES, bench.threads) as ram:
        ram.ask("read")
        for storage in STORAGES:
            work = f"SmolLM2 decode, {DECODE_TOKENS} tokens, {storage}"
            with both_sides(bench, storage, "decode") as (zmlc, llama):
                side, peer = decoders(work, zmlc, llama, DECODE_TOKENS)
                ours, theirs, (per_byte,) = bench.versus(
                    side, peer if bench.llama else None, ram.case("read"), rounds=5
                )
                weight_bytes = llama.ask("sizes")["weight_bytes"]
            yield Row(work, ours, "llama.cpp", theirs, DECODE_GOALS[storage], "token")
            yield Share(storage, weight_bytes, 1 / per_byte, ours, theirs, SHARE_GOAL, SHARE_AIM)


def prefill_operations() -> float:
    """For the mean token. It sees half of the prompt, and only the last one needs logits."""
    config = json.loads((download(SMOLLM2, "config.json") / "config.json").read_bytes())
    width, wide = config["hidden_size"], config["intermediate_size"]
    shared = width * config["num_key_value_heads"] // config["num_attention_heads"]
    # Four projections, the MLP's three matrices, and attention's two products.
    layer = width * (2 * width + 2 * shared + 3 * wide + PREFILL_TOKENS + 1)
    return 2 * (config["num_hidden_layers"] * layer + width * config["vocab_size"] / PREFILL_TOKENS)


def prefill(bench: Bench) -> Iterator[Result]:
    ids = licence_ids(bench)[:PREFILL_TOKENS]
    for storage, (goal, aim) in PREFILL_GOALS.items():
        work = f"SmolLM2 prefill, {PREFILL_TOKENS} tokens, {storage}"
        with both_sides(bench, storage) as (zmlc, llama):
            require_same_logits(work, zmlc, llama, ids)
            side = zmlc.case("prefill", *ids)
            peer = llama.case("prefill", *ids) if bench.llama else None
            if storage == "f16":
                ours, theirs, peak = beside_peak(bench, side, peer, prefill_operations(), rounds=5)
            else:
                # These are multiplied as integers or in bf16, which the peak of f32 does not limit.
                (ours, theirs, _), peak = bench.versus(side, peer, rounds=5), None
        yield Row(work, ours, "llama.cpp", theirs, goal, "token", aim, peak)


def start(bench: Bench) -> Iterator[Result]:
    work = "Process start to first token, Q4_0"
    # Its next token is so certain that rounding cannot change it.
    prompt = "She is a citizen of the United States of"
    generate = ("generate", smollm2_artifact(bench, "Q4_0"), "--prompt", prompt)
    zmlc = first_output(bench.zmlc, *generate, "--max-tokens", 1, "--temperature", 0)
    source = smollm2_gguf(bench, "Q4_0")
    llama = first_output(bench.peer, "first-token", source, bench.threads, prompt)
    require_equal(work, zmlc, llama)
    ours, theirs = bench.medians(zmlc, llama)
    yield Row(work, ours, "llama.cpp", theirs, 1.0)


def perplexity(bench: Bench, name: str, *sides: Server) -> Check:
    case: list[Word] = ["score", *licence_ids(bench)[:PERPLEXITY_TOKENS]]
    ours, theirs = (float(np.exp(-np.mean(side.ask(*case)["given"]))) for side in sides)
    return Check(f"Perplexity, {name}", ours, 1.01 * theirs, f"1% above llama.cpp's {theirs:.5g}")


def quality(bench: Bench) -> Iterator[Result]:
    # The rows of this model are too short for most K-quants, so its Q4_K_M is mainly Q5_0.
    for storage in (*STORAGES, "Q4_K_M"):
        with both_sides(bench, storage) as sides:
            yield perplexity(bench, storage, *sides)


def peak_while_generating(bench: Bench, artifact: pathlib.Path) -> int:
    """The most bytes that `zmlc generate` has resident."""
    flags = ("--prompt", COUNTING, "--max-tokens", DECODE_TOKENS, "--json")
    peak, output = peak_resident(bench.zmlc, "generate", artifact, *flags)
    if (count := len(json.loads(output)["ids"])) != DECODE_TOKENS:
        sys.exit(f"{artifact} stopped after {count} of {DECODE_TOKENS} tokens")
    return peak


def memory(bench: Bench) -> Iterator[Result]:
    for storage in STORAGES:
        artifact = smollm2_artifact(bench, storage)
        with Server(bench.ours, "language", artifact) as zmlc:
            cache = 2 * DECODE_TOKENS * zmlc.ask("sizes")["bytes_per_token"] / 1e6
        size = artifact.stat().st_size / 1e6
        peak = peak_while_generating(bench, artifact) / 1e6
        basis = f"{size:.0f} MB of artifact, {cache:.0f} MB of KV cache and 200 MB"
        yield Check(f"Peak memory in generation, {storage}", peak, size + cache + 200, basis, "MB")


def context(bench: Bench) -> Iterator[Result]:
    work = "Decode step at position 128, Q4_0, context 8,192"
    # The first 128 ids fill the cache untimed, and the next starts 32 timed steps.
    ids = licence_ids(bench)[:129]
    case: list[Word] = ["decode", 32, *ids]
    with (
        Server(bench.ours, "language", smollm2_artifact(bench, "Q4_0", 8192)) as large,
        Server(bench.ours, "language", smollm2_artifact(bench, "Q4_0", 512)) as small,
    ):
        require_same_logits(work, large, small, ids)
        slow, fast = (1e3 * n for n in bench.medians(large.case(*case), small.case(*case)))
    yield Check(work, slow, 1.1 * fast, f"10% above the {fast:.4g} ms with context 512", "ms")


def far(bench: Bench) -> Iterator[Result]:
    work, position, size = "SmolLM2 decode at position 4,000, Q4_0", 4000, 4096
    *ids, last = (2 * licence_ids(bench))[: position + 1]
    with (
        Server(bench.ours, "language", smollm2_artifact(bench, "Q4_0", size)) as zmlc,
        Server(bench.peer, "language", smollm2_gguf(bench, "Q4_0"), bench.threads, size) as llama,
    ):
        require_same_logits(work, zmlc, llama, ids)
        sides = (side.case("resume", position, 64, last) for side in (zmlc, llama))
        ours, theirs = bench.medians(*sides, rounds=7)
    yield Row(work, ours, "llama.cpp", theirs, 1.8, "token")


def k_quants(bench: Bench) -> Iterator[Result]:
    name, source = "SmolLM2-1.7B Q4_K_M", smollm2_gguf(bench, "Q4_K_M", SMOLLM2_LARGE)
    artifact, ids = compiled(bench, source, source.stem), licence_ids(bench)
    size, basis = artifact.stat().st_size / 1e6, source.stat().st_size / 1e6
    yield Check(f"Artifact, {name}", size, 1.1 * basis, f"10% above the {basis:.0f} MB file", "MB")
    # With K-quants, llama.cpp rounds 256 activations to one scale. On this model that moves its
    # logits by a tenth of their length, so the same weights in f16 judge zmlc's results.
    widened = converted(bench, source, source.with_stem(f"{source.stem}-widened"), "f16")
    with (
        Server(bench.peer, "language", source, bench.threads) as llama,
        Server(bench.peer, "language", widened, bench.threads) as judge,
    ):
        work = f"{name} decode, 32 tokens"
        with (
            Server(bench.ours, "decode", artifact) as zmlc,
            Server(bench.peer, "read", READ_BYTES, bench.threads) as ram,
        ):
            ram.ask("read")
            sides = decoders(work, zmlc, llama, 32, judge)
            ours, theirs, per_byte = bench.medians(*sides, ram.case("read"), rounds=5)
        weight_bytes = llama.ask("sizes")["weight_bytes"]
        yield Row(work, ours, "llama.cpp", theirs, 1.4, "token")
        yield Share(name, weight_bytes, 1 / per_byte, ours, theirs, SHARE_GOAL, SHARE_AIM)

        work = f"{name} prefill, {LARGE_PREFILL_TOKENS} tokens"
        with Server(bench.ours, "language", artifact) as zmlc:
            require_same_logits(work, zmlc, judge, ids[:LARGE_PREFILL_TOKENS])
            cases = (side.case("prefill", *ids[:LARGE_PREFILL_TOKENS]) for side in (zmlc, llama))
            ours, theirs = bench.medians(*cases, rounds=3)
            yield Row(work, ours, "llama.cpp", theirs, 1.1, "token", 2.0)
            yield perplexity(bench, name, zmlc, llama)
