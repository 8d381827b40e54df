"""Saves a full-size model with random weights as a folder, as ONNX, and with inputs for both.

Usage: torch_families.py NAME FOLDER
"""

import pathlib
import sys
from collections.abc import Callable

import timm
import torch
import transformers
from huggingface_hub import snapshot_download
from safetensors.torch import save_file

Inputs = dict[str, torch.Tensor]


class Called(torch.nn.Module):
    def __init__(self, model: torch.nn.Module, call: Callable[..., torch.Tensor]) -> None:
        super().__init__()
        self.model, self.call = model, call

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.call(self.model, x)


def like(source: str, kind: str, folder: pathlib.Path) -> torch.nn.Module:
    """With the config, tokenizer and processor of a published model."""
    snapshot_download(source, local_dir=folder, allow_patterns=["*.json", "merges.txt"])
    config = transformers.AutoConfig.from_pretrained(folder, dtype=torch.float32)
    model = getattr(transformers, kind).from_config(config)
    model.save_pretrained(folder)
    return model


def tokens(count: int) -> Inputs:
    """BART reads the result at its token 2."""
    ids = torch.cat([torch.randint(1000, 30_000, (1, count - 1)), torch.tensor([[2]])], 1)
    return {"ids": ids.int(), "lengths": torch.tensor([count]).int()}


def pixels(height: int, width: int) -> Inputs:
    return {"pixel_values": torch.randn(1, 3, height, width)}


def entails(bart: transformers.BartForSequenceClassification, ids: torch.Tensor) -> torch.Tensor:
    return bart.classification_head(bart.model(ids.long(), use_cache=False)[0][:, -1])


def build(name: str, folder: pathlib.Path) -> tuple[torch.nn.Module, Inputs]:
    match name:
        case "modernbert":
            model = like("answerdotai/ModernBERT-base", "AutoModel", folder)
            return Called(model, lambda it, x: it(x)[0].mean(1)), tokens(512)
        case "bart":
            model = like("facebook/bart-large-mnli", "AutoModelForSequenceClassification", folder)
            return Called(model, entails), tokens(64)
        case "siglip":
            model = like("google/siglip-base-patch16-224", "AutoModel", folder)
            return Called(model, lambda it, x: it.vision_model(x).pooler_output), pixels(224, 224)
        case "wav2vec2":
            model = like("facebook/wav2vec2-base-960h", "AutoModelForCTC", folder)
            samples = torch.nn.functional.layer_norm(torch.randn(80_000), [80_000])
            return Called(model, lambda it, x: it(x[None]).logits), {"samples": samples}
        case "detr":
            source = "facebook/detr-resnet-50"
            model = transformers.AutoModelForObjectDetection.from_pretrained(source)
            model.save_pretrained(folder)
            transformers.AutoImageProcessor.from_pretrained(source).save_pretrained(folder)
            return Called(model, lambda it, x: it(x).logits), pixels(800, 1066)
    model = timm.create_model(name)
    # A batch norm's first statistics would let the signal die.
    for _ in range(30):
        model(torch.randn(2, 3, 224, 224))
    timm.models.save_for_hf(model, folder, safe_serialization=True)
    return model, pixels(224, 224)


if __name__ == "__main__":
    torch.set_grad_enabled(False)
    torch.manual_seed(0)
    out = pathlib.Path(sys.argv[2])
    network, inputs = build(sys.argv[1], out)
    save_file(inputs, out / "inputs")
    first, example = next(iter(inputs.items()))
    torch.onnx.export(
        network.eval(), (example,), out / "peer.onnx", input_names=[first], verbose=False
    )
