"""Exports a full-size model to ONNX with PyTorch's default exporter, as its users would.

Usage: torch_export.py NAME OUT.onnx
"""

import sys
from collections.abc import Callable

import torch
import transformers
from transformers import AutoModelForImageClassification as Classifier

IMAGE = "pixel_values", (1, 3, 224, 224)


def mobilenet() -> torch.nn.Module:
    """Random weights, large enough that the signal survives every layer."""
    settings = {"num_labels": 1000, "tf_padding": False, "initializer_range": 0.2}
    return Classifier.from_config(transformers.MobileNetV2Config(**settings))


MODELS: dict[str, tuple[Callable[[], torch.nn.Module], tuple[str, tuple[int, ...]]]] = {
    "resnet50": (lambda: Classifier.from_pretrained("microsoft/resnet-50"), IMAGE),
    "mobilenet": (mobilenet, IMAGE),
    "vit": (lambda: Classifier.from_pretrained("google/vit-base-patch16-224"), IMAGE),
    "whisper": (
        lambda: transformers.WhisperModel.from_pretrained("openai/whisper-tiny").encoder,
        ("input_features", (1, 80, 3000)),
    ),
}

if __name__ == "__main__":
    torch.manual_seed(0)
    load, (name, shape) = MODELS[sys.argv[1]]
    example = (torch.randn(shape),)
    torch.onnx.export(load().eval(), example, sys.argv[2], input_names=[name], verbose=False)
