"""`zmlc serve`, with clients on the same machine that stream their answers."""

import contextlib
import http.client
import itertools
import json
import re
import subprocess
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np

from driver.language import DECODE_TOKENS, require_greedy
from driver.models import licence_ids, smollm2_artifact, smollm2_gguf
from driver.prompts import CHATS, in_chatml
from driver.report import Result, Row
from driver.sides import Answer, Bench, Server, Word, run, start

PROMPT_TOKENS, HISTORY_TOKENS, TURN_TOKENS = 8, 1000, 24


@dataclass
class Completion:
    text: str
    # When it was sent, and when its first and its last text came.
    times: tuple[float, float, float]
    cached: int


@contextlib.contextmanager
def serving(bench: Bench, *words: Word) -> Iterator[int]:
    """The port of a warm server with these artifacts and flags."""
    process = start(bench.zmlc, "serve", *words, "--port", 0, stderr=subprocess.PIPE)
    try:
        assert process.stderr
        log = b"".join(itertools.takewhile(lambda line: line != b"ready\n", process.stderr))
        if not (address := re.search(rb"listening on \S+:(\d+)", log)):
            sys.exit(f"the server did not start: {log.decode()}")
        yield int(address[1])
    finally:
        process.terminate()
        process.wait()


def complete(port: int, prompt: str | list[int], tokens: int) -> Completion:
    streamed = {"stream": True, "stream_options": {"include_usage": True}}
    request = {"prompt": prompt, "max_tokens": tokens, "temperature": 0, "ignore_eos": True}
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port)) as connection:
        sent = time.perf_counter()
        connection.request("POST", "/v1/completions", json.dumps(request | streamed))
        response = connection.getresponse()
        body = response.readline()
        first = time.perf_counter()
        body += response.read()
        last = time.perf_counter()
    if response.status != 200:
        sys.exit(f"the server answered {response.status}: {body.decode()}")
    *chunks, end = (json.loads(event[6:]) for event in body.split(b"\n\n")[:-2])
    if end["usage"]["completion_tokens"] != tokens:
        sys.exit(f"the server gave {end['usage']} instead of {tokens} tokens")
    text = "".join(chunk["choices"][0]["text"] for chunk in chunks)
    cached = end["usage"]["prompt_tokens_details"]["cached_tokens"]
    return Completion(text, (sent, first, last), cached)


def many_clients(bench: Bench, port: int, clients: int) -> Row:
    work = f"SmolLM2 Q4_0, {clients} clients over HTTP, in all"
    source, ids = smollm2_gguf(bench, "Q4_0"), licence_ids(bench)[100:][: clients * PROMPT_TOKENS]
    prompts = [ids[at : at + PROMPT_TOKENS] for at in range(0, len(ids), PROMPT_TOKENS)]

    def together(prompts: list[list[int]]) -> Answer:
        with ThreadPoolExecutor(clients) as pool:
            done = list(pool.map(lambda prompt: complete(port, prompt, DECODE_TOKENS), prompts))
        seconds = max(it.times[2] for it in done) - min(it.times[0] for it in done)
        return {"seconds": seconds / (clients * DECODE_TOKENS), "result": done}

    with Server(bench.peer, "language", source, bench.threads) as llama:
        for prompt, answer in list(zip(prompts, together(prompts)["result"], strict=True))[::4]:
            with open("answer.txt", "w") as file:
                file.write(answer.text)
            result = json.loads(run(bench.peer, "tokenize", source, file.name))
            require_greedy(work, llama, {"prompt": prompt, "result": result})
    with Server(bench.peer, "batch", source, bench.threads, clients) as llama:
        peer = llama.case("decode", DECODE_TOKENS, *ids)
        peer()
        ours, theirs = bench.medians(lambda: together(prompts), peer, rounds=5)
    return Row(work, ours, "llama.cpp, batched", theirs, 1.3, "token", 2.0)


def one_client(bench: Bench) -> Row:
    work, artifact = "SmolLM2 Q4_0, one client over HTTP", smollm2_artifact(bench, "Q4_0")
    seconds, tokens = np.zeros(2), 0
    with serving(bench, artifact) as port:
        for prompt in [in_chatml(it) for it in CHATS] * (bench.rounds or 3):
            flags = ("--prompt", prompt, "--max-tokens", DECODE_TOKENS, "--logit-bias", "2=-inf")
            direct = json.loads(run(bench.zmlc, "generate", artifact, *flags, "--json"))
            if (count := len(direct["ids"])) > 1:
                _, first, last = complete(port, prompt, count).times
                seconds += last - first, (count - 1) / direct["decode_tokens_per_s"]
                tokens += count - 1
    served, alone = (seconds / tokens).tolist()
    return Row(work, served, "zmlc generate", alone, 0.97, "token", 1.0)


def second_turn(bench: Bench, port: int) -> Row:
    work = f"First token of a turn of {TURN_TOKENS} tokens, after {HISTORY_TOKENS:,} of history"
    ids, history = licence_ids(bench), list[int]()
    starts = itertools.count(1000)

    def turn(new: list[int], cached: int) -> Answer:
        history.extend(new)
        done = complete(port, history, 1)
        if done.cached != cached:
            sys.exit(f"{work}: {done.cached} tokens were cached instead of {cached}")
        return {"seconds": done.times[1] - done.times[0]}

    def first() -> Answer:
        # A conversation that the server has not seen.
        history.clear()
        return turn([next(starts), *ids[1:HISTORY_TOKENS]], 0)

    def second() -> Answer:
        return turn(ids[HISTORY_TOKENS:][:TURN_TOKENS], HISTORY_TOKENS)

    whole, rest = bench.medians(first, second, rounds=5)
    return Row(work, rest, "zmlc, the first turn", whole, 10.0)


def serve(bench: Bench) -> Iterator[Result]:
    with serving(bench, smollm2_artifact(bench, "Q4_0"), "--no-speculation") as port:
        yield many_clients(bench, port, 8)
        yield many_clients(bench, port, 16)
        yield second_turn(bench, port)
    yield one_client(bench)
