"""BERT-base and ResNet-50 in f16, from ONNX."""

import contextlib
import importlib.util
import sys
import unittest.mock

import torch
import transformers
from safetensors.torch import load_file, save_file

from .common import DEVICE, Run, compiled, graphed_seconds, row

# Only this part of the exporter needs the package `onnx`, which a machine with a card may lack.
OPTIONAL = "torch.onnx._internal.torchscript_exporter.onnx_proto_utils._add_onnxscript_fn"


class First(torch.nn.Module):
    """A model's first output."""

    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, *inputs: torch.Tensor) -> torch.Tensor:
        output: torch.Tensor = self.model(*inputs)[0]
        return output


def bert(run: Run) -> None:
    config = transformers.BertConfig(num_hidden_layers=1 if run.is_small else 12)
    ids = torch.randint(config.vocab_size, (2, 48) if run.is_small else (32, 384))
    mask = (torch.arange(ids.shape[1]) < ids.shape[1] - torch.arange(len(ids))[:, None]).long()
    model = transformers.BertModel(config, add_pooling_layer=False)
    measure(run, f"BERT-base, {len(ids)} x {ids.shape[1]}", model, {"ids": ids, "mask": mask})


def resnet(run: Run) -> None:
    depths = [1] * 4 if run.is_small else [3, 4, 6, 3]
    model = transformers.ResNetForImageClassification(
        transformers.ResNetConfig(depths=depths, num_labels=1000)
    )
    pixels = torch.randn(2, 3, 64, 64) if run.is_small else torch.randn(32, 3, 224, 224)
    # Without statistics for its norms, a random model's values would pass the range of f16.
    for _ in range(30):
        model.to(DEVICE)(pixels.to(DEVICE))
    measure(run, f"ResNet-50, {len(pixels)} images", model, {"pixels": pixels.half()})


def measure(run: Run, name: str, model: torch.nn.Module, inputs: dict[str, torch.Tensor]) -> None:
    source, artifact, given, made = (run.folder / it for it in ["m.onnx", "m.zmlc", "in", "out"])
    model, arguments = First(model).eval().to(DEVICE), [it.to(DEVICE) for it in inputs.values()]
    wide = [it.float() if it.is_floating_point() else it for it in arguments]
    expected = model.half().float()(*wide).cpu()
    model.half()
    with contextlib.ExitStack() as stack:
        if not importlib.util.find_spec("onnx"):
            stack.enter_context(unittest.mock.patch(OPTIONAL, lambda exported, _: exported))
        torch.onnx.export(
            model,
            tuple(arguments),
            source,
            input_names=list(inputs),
            output_names=["result"],
            opset_version=20,
            dynamo=False,
        )
    save_file(inputs, given)
    # The card compiles it, so that XLA can time its kernels.
    run.zmlc("compile", source, "-o", artifact, "--target", "portable")
    run.zmlc("run", artifact, "--input", given, "--output", made)
    error = ((load_file(made)["result"].float() - expected).norm() / expected.norm()).item()
    if not error < 0.03:
        sys.exit(f"the result is off by {error} of its length")

    timed = run.zmlc("bench", artifact, "--input", given, "--json")["entries"][0]["buckets"][0]
    torch.backends.cudnn.benchmark = True
    last = {"memory_format": torch.channels_last}
    peer = compiled(model.to(**last))
    arguments = [it.to(**last) if it.dim() == 4 else it for it in arguments]
    row(name, timed["latency_ms"]["p50"] / 1e3, graphed_seconds(lambda: peer(*arguments)))
