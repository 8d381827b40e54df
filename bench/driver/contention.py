"""Decoding when the cores are wanted by others: by another model, or by other programs."""

import contextlib
import http.client
import json
import statistics
import sys
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

from driver.embedding import MINILM
from driver.language import COUNTING, both_sides, decoders
from driver.models import compiled, smollm2_artifact
from driver.report import Result, Row
from driver.serving import complete, serving
from driver.sides import Answer, Bench, Side, start

TOKENS = 64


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


def neighbours(bench: Bench) -> Iterator[Result]:
    small = compiled(bench, f"hf://{MINILM}", "minilm-served")
    request = json.dumps({"input": "A compiler turns models into programs."})

    def latency(port: int) -> Answer:
        seconds = []
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port)) as connection:
            for _ in range(50):
                time.sleep(0.005)
                sent = time.perf_counter()
                connection.request("POST", "/v1/embeddings", request)
                response = connection.getresponse()
                if response.read() and response.status != 200:
                    sys.exit(f"the server answered {response.status}")
                seconds.append(time.perf_counter() - sent)
        return {"seconds": statistics.median(seconds)}

    def beside(port: int) -> Answer:
        done = threading.Event()

        def generate() -> None:
            while not done.is_set():
                complete(port, COUNTING, 256)

        with ThreadPoolExecutor(1) as pool:
            generating = pool.submit(generate)
            try:
                return latency(port)
            finally:
                done.set()
                generating.result()

    with serving(bench, smollm2_artifact(bench, "Q4_0"), small, "--no-speculation") as port:
        busy, alone = bench.medians(lambda: beside(port), lambda: latency(port), rounds=5)
    work = "MiniLM over HTTP, beside a generator in its server"
    yield Row(work, busy, "zmlc, alone", alone, 1 / 3, aim=1 / 1.5)
