"""Encoders, image and speech models from their checkpoints, beside PyTorch's export of the same."""

import pathlib
import shutil
from collections.abc import Iterator

from driver.models import compiled
from driver.network import TOLERANCE, both_sides
from driver.report import Result, Row
from driver.sides import BENCH, Bench, chosen, require_close, run

# The names are those in torch_families.py.
WORK = {
    "modernbert": "ModernBERT-base, 512 tokens",
    "bart": "BART-large as a classifier, 64 tokens",
    "siglip": "SigLIP-base, one image",
    "resnet18": "timm's ResNet-18",
    "efficientnet_b0": "timm's EfficientNet-B0",
    "convnext_tiny": "timm's ConvNeXt-T",
    "vit_base_patch16_224": "timm's ViT-B/16",
    "wav2vec2": "wav2vec2-base, 5 s",
    "detr": "DETR, 800 x 1,066",
}


def families(bench: Bench) -> Iterator[Result]:
    for name in chosen(WORK):
        if not (folder := pathlib.Path(f"family-{name}")).exists():
            shutil.rmtree(partial := folder.with_suffix(".partial"), ignore_errors=True)
            run(bench.torch, BENCH / "torch_families.py", name, partial)
            partial.replace(folder)
        inputs, artifact = folder / "inputs", compiled(bench, folder, folder.name)
        with both_sides(bench, artifact, folder / "peer.onnx") as sides:
            got, expected = (side.ask("result", inputs)["result"] for side in sides)
            require_close(WORK[name], got, expected, TOLERANCE)
            ours, theirs = bench.medians(*(it.case("time", inputs) for it in sides), rounds=7)
        yield Row(WORK[name], ours, "ONNX Runtime", theirs, 1.1, aim=2.0)
