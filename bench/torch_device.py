"""Makes a model with random weights, holds zmlc's results to transformers', and times both.

It is one of the device checks, so it needs no network and no other file of the benchmarks.
"""

import argparse
import json
import os
import pathlib
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from typing import Any

import tokenizers
import torch
import transformers
from safetensors.torch import load_file, save_file

KEYS = "num_hidden_layers hidden_size intermediate_size num_attention_heads vocab_size".split()
LLAMAS = {"1b": (16, 2048, 8192, 32, 128256), "8b": (32, 4096, 14336, 32, 128256)}
SMALL_LLAMA = (2, 256, 512, 16, 5000)
PROMPT, CHECKED, TIMED = 100, 16, 256
DEVICE = "cpu" if os.environ.get("ZMLC_PLATFORM") == "cpu" else "cuda"


def zmlc(program: str, *arguments: object) -> Any:  # noqa: ANN401
    """What the command prints as JSON, if it was asked to."""
    words = [program, *map(str, arguments)]
    printed = subprocess.run(words, check=True, stdout=subprocess.PIPE).stdout
    return json.loads(printed) if "--json" in words else None


def median_seconds(work: Callable[[], object], rounds: int) -> float:
    """The first round is left out."""
    samples = []
    for _ in range(1 + rounds):
        start = time.perf_counter()
        work()
        if DEVICE == "cuda":
            torch.cuda.synchronize()
        samples.append(time.perf_counter() - start)
    return sorted(samples[1:])[rounds // 2]


def table(cells: dict[str, str]) -> None:
    print("| Figure | Value |\n|---|---|")
    print(*(f"| {name} | {value} |" for name, value in cells.items()), sep="\n")


def round_to_q4_0(matrix: torch.Tensor) -> None:
    blocks = matrix.float().view(-1, 32)
    step = blocks.gather(1, blocks.abs().argmax(1, keepdim=True)) / -8
    codes = (blocks / step + 8.5).floor().clamp(0, 15)
    matrix.copy_(((codes - 8) * step.half().float()).view_as(matrix))


def llama(program: str, folder: pathlib.Path, name: str, small: bool) -> None:
    size, is_quantized = name.split("-")[1], name.endswith("q4")
    config = transformers.LlamaConfig(
        **dict(zip(KEYS, SMALL_LLAMA if small else LLAMAS[size], strict=True)),
        num_key_value_heads=8,
        tie_word_embeddings=size == "1b",
        bos_token_id=None,
        eos_token_id=None,
    )
    with torch.device(DEVICE):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    model.save_pretrained(folder)
    words = {f"w{it}": it for it in range(config.vocab_size)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, "w0"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    tokenizer.save(str(folder / "tokenizer.json"))

    artifact = folder / "m.zmlc"
    # The card compiles it, so that XLA can time its kernels.
    flags = "--target portable --lengths 128 --batches 1" + " --quantize q4_0" * is_quantized
    zmlc(program, "compile", folder, "-o", artifact, *flags.split())
    prompt = torch.randint(config.vocab_size, (PROMPT,)).tolist()
    command = ["generate", artifact, "--json", "--prompt", " ".join(f"w{it}" for it in prompt)]
    checked = zmlc(program, *command, "--max-tokens", CHECKED, "--logprobs", 0)
    timed = zmlc(program, *command, "--max-tokens", TIMED)
    if timed["ids"][:CHECKED] != checked["ids"] or len(timed["ids"]) != TIMED:
        sys.exit(f"the device chose {timed['ids']}, and the host {checked['ids']}")

    matrices = [it for it in model.parameters() if it.dim() == 2]
    for matrix in matrices if is_quantized else []:
        round_to_q4_0(matrix)
    ids = torch.tensor([prompt + checked["ids"]], device=DEVICE)
    scores = model(ids).logits[0, PROMPT - 1 : -1].float().log_softmax(-1)
    expected = scores.gather(1, ids[0, PROMPT:, None])[:, 0].cpu()
    got = torch.tensor([it["log_prob"] for it in checked["logprobs"]])
    # The scores of a model that had nothing to do with this one would be off by several spreads.
    error = ((got - expected).abs().mean() / scores.std()).item()
    if not error < 0.1:
        sys.exit(f"zmlc's log-probabilities are {got}, and transformers' {expected}")

    def generating(count: int) -> float:
        return median_seconds(lambda: model.generate(ids[:, :PROMPT], max_new_tokens=count), 3)

    theirs, ours = 32 / (generating(33) - generating(1)), timed["decode_tokens_per_s"]
    memory = torch.ones(1 << (26 if small else 30), device=DEVICE)
    bandwidth = memory.nbytes / median_seconds(memory.sum, 9)
    # Of an embedding that is not also the head, a step reads one row.
    read = sum(it.numel() for it in matrices[0 if size == "1b" else 1 :])
    limit = bandwidth / (read * (18 / 32 if is_quantized else 2))
    table(
        {
            "parameters": f"{model.num_parameters():,}",
            "mean error of a log-probability, over the scores' spread": f"{error:.2g}",
            "zmlc's decode": f"{ours:.1f} tok/s",
            "transformers' decode, in bf16": f"{theirs:.1f} tok/s",
            "speed ratio": f"{ours / theirs:.2f}x",
            "read bandwidth": f"{bandwidth / 1e9:.0f} GB/s",
            "zmlc's share of the limit": f"{ours / limit:.0%}",
        }
    )


def resnet(program: str, folder: pathlib.Path, small: bool) -> None:
    config = transformers.ResNetConfig(depths=[1] * 4 if small else [3, 4, 6, 3], num_labels=1000)
    model = transformers.ResNetForImageClassification(config).eval()
    model.save_pretrained(folder)
    artifact, inputs, outputs = (folder / it for it in ["m.zmlc", "in", "out"])
    pixels = torch.randn(8, 3, 224, 224)
    save_file({"pixel_values": pixels}, inputs)
    zmlc(program, "compile", folder, "-o", artifact, "--target", "portable", "--batches", 8)
    zmlc(program, "run", artifact, "--input", inputs, "--output", outputs)
    got, expected = load_file(outputs)["logits"], model(pixels).logits
    error = ((got - expected).norm() / expected.norm()).item()
    if not error < (1e-4 if DEVICE == "cpu" else 1e-2):
        sys.exit(f"the logits are off by {error} of their length")

    bucket = zmlc(program, "bench", artifact, "--json")["entries"][0]["buckets"][0]
    model, pixels = model.to(DEVICE), pixels.to(DEVICE)
    ours, theirs = bucket["latency_ms"]["p50"], 1e3 * median_seconds(lambda: model(pixels), 15)
    table(
        {
            "parameters": f"{model.num_parameters():,}",
            "error of the logits, over their length": f"{error:.2g}",
            "zmlc, batch 8": f"{ours:.2f} ms",
            "PyTorch": f"{theirs:.2f} ms",
            "speed ratio": f"{theirs / ours:.2f}x",
        }
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("zmlc")
    parser.add_argument("model", choices=["resnet-50", "llama-1b", "llama-8b", "llama-8b-q4"])
    parser.add_argument("--small", action="store_true", help="make the model a small one")
    args = parser.parse_args()
    torch.manual_seed(0)
    torch.set_grad_enabled(False)
    with tempfile.TemporaryDirectory() as folder:
        if args.model == "resnet-50":
            resnet(args.zmlc, pathlib.Path(folder), args.small)
        else:
            llama(args.zmlc, pathlib.Path(folder), args.model, args.small)


if __name__ == "__main__":
    main()
