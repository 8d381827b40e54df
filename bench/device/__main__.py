"""Prints the rows of one model's table, each as soon as it is known."""

import argparse
import pathlib

import torch

from . import encoders, llama
from .common import Run

MODELS = ["llama-8b", "llama-8b-q4", "llama-8b-fp8", "bert", "resnet-50"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("zmlc")
    parser.add_argument("model", choices=MODELS)
    parser.add_argument("folder", type=pathlib.Path, help="for files that the models share")
    parser.add_argument("--small", action="store_true", help="make the model a small one")
    args = parser.parse_args()
    torch.manual_seed(0)
    torch.set_grad_enabled(False)
    run = Run(args.zmlc, args.folder, args.small)
    print("| Work | zmlc | PyTorch | Speed ratio |\n|---|---|---|---|", flush=True)
    if args.model == "bert":
        encoders.bert(run)
    elif args.model == "resnet-50":
        encoders.resnet(run)
    else:
        llama.measure(run, args.model.removeprefix("llama-8b").lstrip("-") or "bf16")


main()
