"""A model of Llama-8B's shape, through `zmlc serve` on the loopback interface."""

import concurrent.futures
import contextlib
import http.client
import json
import pathlib
import random
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from typing import Any

import tokenizers
import torch
import transformers

from .common import DEVICE, Run, median_seconds, row
from .peer import Peer

KEYS = "num_hidden_layers hidden_size intermediate_size num_attention_heads vocab_size".split()
FLAGS = {"bf16": "", "q4": "--quantize q4_0", "fp8": "--precision fp8"}


class Client:
    def __init__(self, port: int, vocabulary: int) -> None:
        self.port, self.vocabulary = port, vocabulary

    def complete(self, prompt: list[int], count: int, **more: int) -> Any:  # noqa: ANN401
        request = {"prompt": prompt, "max_tokens": count, "temperature": 0, **more}
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", self.port)) as link:
            headers = {"content-type": "application/json"}
            link.request("POST", "/v1/completions", json.dumps(request | {"model": "m"}), headers)
            response = link.getresponse()
            reply = json.load(response)
        if response.status == 503:
            raise ConnectionError(reply)
        if response.status != 200 or reply["usage"]["completion_tokens"] != count:
            sys.exit(f"the server gave {reply}")
        return reply["choices"][0]

    def prompt(self, length: int) -> list[int]:
        """A new one, of which the cache has nothing."""
        return random.choices(range(self.vocabulary), k=length)

    def seconds(self, length: int, count: int) -> float:
        return median_seconds(lambda: self.complete(self.prompt(length), count), 3)


@contextlib.contextmanager
def served(run: Run, artifact: pathlib.Path, vocabulary: int) -> Iterator[Client]:
    """Once it has given a token."""
    with socket.create_server(("127.0.0.1", 0)) as spare:
        client = Client(spare.getsockname()[1], vocabulary)
    command = [run.program, "serve", "--map", str(artifact), "--port", str(client.port)]
    with subprocess.Popen([*command, "--queue", "256"]) as server:
        try:
            while server.poll() is None:
                with contextlib.suppress(ConnectionError):
                    client.complete([1], 1)
                    break
                time.sleep(0.02)
            yield client
        finally:
            server.terminate()


def saved(run: Run) -> transformers.LlamaForCausalLM:
    """The same in every process."""
    sizes = (2, 256, 512, 16, 5000) if run.is_small else (32, 4096, 14336, 32, 128256)
    config = transformers.LlamaConfig(
        **dict(zip(KEYS, sizes, strict=True)),
        num_key_value_heads=8,
        max_position_embeddings=8448,
        bos_token_id=None,
        eos_token_id=None,
    )
    with torch.device(DEVICE):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    if not (run.folder / "llama/tokenizer.json").exists():
        model.save_pretrained(run.folder / "llama")
        words = {f"w{it}": it for it in range(config.vocab_size)}
        tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, "w0"))
        tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
        tokenizer.save(str(run.folder / "llama/tokenizer.json"))
    return model


def round_to_q4_0(matrix: torch.Tensor) -> None:
    blocks = matrix.float().view(-1, 32)
    step = blocks.gather(1, blocks.abs().argmax(1, keepdim=True)) / -8
    codes = (blocks / step + 8.5).floor().clamp(0, 15)
    matrix.copy_(((codes - 8) * step.half().float()).view_as(matrix))


def check(client: Client, model: transformers.LlamaForCausalLM, bound: float) -> None:
    prompt = client.prompt(100)
    reported = client.complete(prompt, 16, logprobs=0)
    new = [int(word[1:]) for word in reported["text"].split()]
    ids = torch.tensor([prompt + new], device=DEVICE)
    scores = model(ids).logits[0, len(prompt) - 1 : -1].float().log_softmax(-1)
    expected = scores.gather(1, ids[0, len(prompt) :, None])[:, 0].cpu()
    got = torch.tensor(reported["logprobs"]["token_logprobs"])
    # The scores of a model that had nothing to do with this one would be off by several spreads.
    if not (got - expected).abs().mean().item() < bound * scores.std().item():
        sys.exit(f"zmlc's log-probabilities are {got}, and transformers' {expected}")


def measure(run: Run, kind: str) -> None:
    model, artifact = saved(run), run.folder / "m.zmlc"
    clients, chunk, far = (4, 256, 500) if run.is_small else (256, 2048, 8000)
    # The card compiles these few buckets itself. Its target has them by default, among others.
    flags = f"--target portable --batches 1,{clients // 2},{clients} --lengths {chunk}"
    flags += f" --cache-tokens {clients * 320}"
    run.zmlc("compile", run.folder / "llama", "-o", artifact, *f"{flags} {FLAGS[kind]}".split())
    for matrix in model.parameters():
        if kind == "q4" and matrix.dim() == 2:
            round_to_q4_0(matrix)

    # Each has its name, zmlc's seconds, its tokens if it is a rate, and PyTorch's steps for it.
    rows: list[tuple[str, float, int | None, list[tuple[float, int, int, int]]]] = []
    with served(run, artifact, model.config.vocab_size) as client:
        check(client, model, 0.5 if kind == "fp8" else 0.1)
        for length in [100, far] if kind != "fp8" else []:
            step = (client.seconds(length, 129) - client.seconds(length, 1)) / 128
            rows.append(
                (f"one sequence after {length:,} tokens", step, 1, [(1, 1, 1, length + 64)])
            )
        for length in [128, chunk] if kind != "fp8" else []:
            whole = (1, 1, length, length)
            rows.append(
                (f"a prompt of {length:,} tokens", client.seconds(length, 1), None, [whole])
            )
        if kind != "q4":
            with concurrent.futures.ThreadPoolExecutor(clients) as pool:
                prompts = iter([client.prompt(128) for _ in range(2 * clients)])
                seconds = median_seconds(
                    lambda: list(
                        pool.map(lambda _: client.complete(next(prompts), 128), range(clients))
                    ),
                    1,
                )
            steps = [(clients * 128 / chunk, chunk // 128, 128, 128), (127, clients, 1, 192)]
            rows.append(
                (f"{clients} clients, 128 tokens in and out", seconds, 128 * clients, steps)
            )
    start = time.perf_counter()
    with served(run, artifact, model.config.vocab_size):
        row("from a server's second start to its first token", time.perf_counter() - start, None)
    artifact.unlink()

    # PyTorch has no Q4_0, and no server: its figures are for its steps alone.
    peer = Peer(model, torch.float8_e4m3fn if kind == "fp8" else torch.bfloat16)
    for name, seconds, tokens, steps in rows:
        theirs = None if kind == "q4" else sum(it[0] * peer.seconds(*it[1:]) for it in steps)
        row(name, seconds, theirs, tokens)
