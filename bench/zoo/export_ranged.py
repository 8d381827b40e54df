"""Exports or fetches the models whose sizes vary.

Usage: python -m zoo.export_ranged FOLDER NAME...
"""

import pathlib
import shutil
import subprocess
import sys
import tempfile
from typing import Any

import numpy as np
import onnx
import onnxmltools
import torch
import transformers
import xgboost
from huggingface_hub import hf_hub_download
from onnxmltools.convert.common.data_types import FloatTensorType
from torch import Tensor
from torchvision.models import detection

from zoo.export import Part, settle_norms
from zoo.ranged import noise, picture

SILERO = "silero-vad==6.3"
IMAGE = {2: "height", 3: "width"}


def wav2vec2(path: pathlib.Path) -> None:
    model = transformers.Wav2Vec2ForCTC.from_pretrained("facebook/wav2vec2-base-960h")
    torch.onnx.export(
        Part(model, lambda it, x: it(x).logits).eval(),
        (torch.randn(1, 16_000),),
        path,
        input_names=["audio"],
        dynamic_shapes=({1: "samples"},),
        verbose=False,
    )


def detr(path: pathlib.Path) -> None:
    def pick(model: Any, x: Tensor) -> Tensor:  # noqa: ANN401
        found = model(x)
        return torch.cat([found.logits, found.pred_boxes], 2)

    model = transformers.DetrForObjectDetection.from_pretrained("facebook/detr-resnet-50")
    example = (torch.randn(1, 3, 480, 640),)
    options: dict[str, Any] = {"input_names": ["pixels"], "verbose": False}
    torch.onnx.export(Part(model, pick).eval(), example, path, dynamic_shapes=(IMAGE,), **options)


def ssdlite(path: pathlib.Path) -> None:
    """With random weights, under which about a thousand boxes pass the score's threshold."""
    model = detection.ssdlite320_mobilenet_v3_large(weights_backbone=None, score_thresh=0.05)
    for layer in model.modules():
        if isinstance(layer, torch.nn.Conv2d):
            torch.nn.init.kaiming_normal_(layer.weight)
    rng = np.random.default_rng(0)
    images = torch.from_numpy(np.concatenate([picture(rng, 320, 320) for _ in range(4)]))
    settle_norms(model.eval(), (images,))
    features = list(model.eval().backbone(2 * images - 1).values())
    spread = model.head(features)["cls_logits"].std().item()
    for layer in model.head.classification_head.module_list:
        layer[1].weight.data *= 1.5 / spread
        layer[1].bias.data.view(-1, 91)[:, 0] = 7
    torch.onnx.export(
        Part(model, lambda it, x: it(x)[0]).eval(),
        (torch.from_numpy(picture(rng, 480, 640)),),
        path,
        input_names=["pixels"],
        output_names=["boxes", "scores", "labels"],
        dynamic_axes={"pixels": IMAGE},
        dynamo=False,
    )


def piper(path: pathlib.Path) -> None:
    voice = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
    shutil.copyfile(hf_hub_download("rhasspy/piper-voices", voice), path)


def silero(path: pathlib.Path) -> None:
    """From its makers' package."""
    with tempfile.TemporaryDirectory() as folder:
        install = "-m", "pip", "install", "--quiet", "--no-deps", "--target", folder, SILERO
        subprocess.run([sys.executable, *install], check=True)
        shutil.copyfile(pathlib.Path(folder, "silero_vad/data/silero_vad.onnx"), path)


def minilm(path: pathlib.Path) -> None:
    shutil.copyfile(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"), path)


def trees(path: pathlib.Path) -> None:
    rng = np.random.default_rng(0)
    rows = noise(rng, 20_000, 40)
    labels = np.sin(rows @ noise(rng, 40, 8) / 4).sum(1) + noise(rng, len(rows)) / 2 > 0
    model = xgboost.XGBClassifier(n_estimators=500, max_depth=6).fit(rows, labels)
    inputs = [("features", FloatTensorType(["rows", 40]))]
    exported = onnxmltools.convert_xgboost(model, initial_types=inputs)
    # The sides are compared on their first result, and the probabilities say more than the labels.
    exported.graph.output.reverse()
    onnx.save(exported, path)


WRITERS = [wav2vec2, detr, ssdlite, piper, silero, minilm, trees]


def main(folder: pathlib.Path, names: list[str]) -> None:
    for write in (it for it in WRITERS if it.__name__ in names):
        torch.manual_seed(0)
        partial = folder / f"{write.__name__}.partial"
        shutil.rmtree(partial, ignore_errors=True)
        partial.mkdir(parents=True)
        write(partial / "model.onnx")
        partial.replace(folder / write.__name__)


if __name__ == "__main__":
    main(pathlib.Path(sys.argv[1]), sys.argv[2:])
