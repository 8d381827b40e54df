"""Answers of SmolLM2-1.7B with guessed tokens, and generations that share their steps."""

import json
import pathlib
import sys
from collections.abc import Callable, Iterator

from driver.bindings import with_module
from driver.gguf_file import write_random
from driver.models import SMOLLM2, SMOLLM2_LARGE, compiled, download, smollm2_artifact, smollm2_gguf
from driver.prompts import CHATS, EDITS, in_chatml
from driver.report import Result, Row
from driver.sides import BENCH, Answer, Bench, Server, require_equal

NAME = "SmolLM2-1.7B Q4_K_M"
EDIT_TOKENS, CHAT_TOKENS, NOISE_TOKENS = 128, 96, 48

# It takes the index of a prompt, and the answers of the sides before it.
Answerer = Callable[[int, list[Answer]], Answer]


def prompts_file(name: str, questions: list[str]) -> pathlib.Path:
    path = pathlib.Path(f"{name}.json")
    path.write_text(json.dumps([in_chatml(it) for it in questions]))
    return path


def ours(zmlc: Server, case: str, tokens: int, temperature: int = 0) -> Answerer:
    def answer(index: int, earlier: list[Answer]) -> Answer:
        made = zmlc.ask(case, temperature, tokens, index)
        if earlier and made["result"] != earlier[0]["result"]:
            sys.exit(f"speculation changed the answer to prompt {index}")
        return made

    return answer


def theirs(llama: Server, method: str, tokens: int, lengths: tuple[int, int] = (0, 0)) -> Answerer:
    return lambda _, earlier: llama.ask(method, *lengths, tokens, *earlier[0]["prompt"])


def per_token(bench: Bench, count: int, *sides: Answerer) -> tuple[list[float], int]:
    """Each side's seconds for a token, over all prompts in turn, and the first's right guesses."""
    rows = []
    for index in list(range(count)) * (bench.rounds or 1):
        answers: list[Answer] = []
        for side in sides:
            answers.append(side(index, answers))
        rows.append(answers)
    each = zip(*rows, strict=True)
    seconds = [sum(it["seconds"] for it in own) / sum(it["tokens"] for it in own) for own in each]
    return seconds, sum(row[0]["accepted"] for row in rows)


def speculation(bench: Bench) -> Iterator[Result]:
    source, small = smollm2_gguf(bench, "Q4_K_M", SMOLLM2_LARGE), smollm2_gguf(bench, "Q4_0")
    artifact, draft = compiled(bench, source, source.stem), smollm2_artifact(bench, "Q4_0")
    off, own = "zmlc with speculation off", "llama.cpp with its own speculation"
    with Server(bench.peer, "speculate", source, small, bench.threads) as llama:
        llama.ask("none", 0, 0, 4, 1, 2, 3)
        with Server(bench.ours, "answer", artifact, prompts_file("edits", EDITS)) as zmlc:
            sides = [ours(zmlc, it, EDIT_TOKENS) for it in ("default", "off")]
            sides += [theirs(llama, it, EDIT_TOKENS) for it in ("none", "ngram-simple")]
            sides += [theirs(llama, "ngram-simple", EDIT_TOKENS, (3, 7))]
            (guessed, plain, peer, *guessing), _ = per_token(bench, len(EDITS), *sides)
            work = f"{NAME}, editing what the prompt gives"
            yield Row(work, guessed, "llama.cpp", peer, 2.0, "token", 3.0)
            yield Row(work, guessed, off, plain, 1.9, "token", 3.0)
            yield Row(work, guessed, own, min(guessing), 1.1, "token", 1.5)

            # At this temperature the text is noise.
            sides = [ours(zmlc, it, NOISE_TOKENS, temperature=20) for it in ("default", "off")]
            (guessed, plain), accepted = per_token(bench, len(EDITS), *sides)
            work = f"{NAME}, text of which no draft is accepted"
            if accepted:
                sys.exit(f"{work}: {accepted} were")
            yield Row(work, guessed, off, plain, 0.97, "token", 1.0)

        with Server(bench.ours, "answer", artifact, prompts_file("chats", CHATS), draft) as zmlc:
            sides = [ours(zmlc, it, CHAT_TOKENS) for it in ("default", "off")]
            sides += [theirs(llama, it, CHAT_TOKENS) for it in ("none", "draft-simple")]
            (guessed, plain, peer, drafting), _ = per_token(bench, len(CHATS), *sides)
        work, (least, name) = f"{NAME}, chat with a draft", min((plain, off), (peer, "llama.cpp"))
        yield Row(work, guessed, name, least, 1.3, "token", 2.0)
        yield Row(work, guessed, own, drafting, 1.1, "token", 1.5)


def widths(bench: Bench) -> Iterator[Result]:
    tokenizer = download(SMOLLM2, "tokenizer.json") / "tokenizer.json"
    for blocks in "Q4_0", "Q5_0", "Q8_0", "Q4_K", "Q5_K", "Q6_K":
        write_random(tokenizer, source := pathlib.Path("random.gguf"), blocks, 12)
        artifact = compiled(bench, source, f"random-{blocks}", "--batches", "1,4,8")
        for rows in 4, 8:
            with Server(bench.ours, "steps", artifact) as zmlc:
                wide, narrow = bench.medians(zmlc.case(rows), zmlc.case(1), rounds=5)
            work = f"A step of {rows} tokens, {blocks}"
            yield Row(work, wide, "a step of one", narrow, 0.5, aim=0.8)
        source.unlink()
        artifact.unlink()


def threads(bench: Bench) -> Iterator[Result]:
    work, prompts = "SmolLM2 Q4_0, 8 Python threads", prompts_file("all", CHATS + EDITS[:6])
    python = with_module(bench)[:-1]
    script = BENCH / "python_threads.py"
    with Server(*python, script, smollm2_artifact(bench, "Q4_0"), prompts) as zmlc:
        many, one = zmlc.case(8, 64), zmlc.case(1, 64)
        require_equal(work, many, one)
        together, in_turn = bench.medians(many, one, rounds=5)
    yield Row(work, together, "the same calls in turn", in_turn, 2.0, "token", 3.0)
