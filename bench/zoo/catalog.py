"""The zoo's models by name. The driver reads this too, so it imports nothing of PyTorch's."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True)
class Entry:
    title: str
    # The sizes of one item of each input. Ids are integers below 10,000.
    inputs: dict[str, tuple[int, ...]] = field(hash=False)
    # Measured besides a batch of 1.
    batch: int
    # Such a model is never profiled, so it stands for those that zmlc has not seen.
    aside: bool = False
    # The forms in which it is measured in int8 too: QDQ, QOperator or dynamic.
    quantized: tuple[str, ...] = ()

    def draw(self, rng: np.random.Generator, batch: int) -> dict[str, NDArray[Any]]:
        return {
            name: rng.integers(0, 10_000, (batch, *sizes))
            if name == "ids"
            else rng.standard_normal((batch, *sizes), np.float32)
            for name, sizes in self.inputs.items()
        }


def image(side: int) -> dict[str, tuple[int, ...]]:
    return {"image": (3, side, side)}


VIDEO: dict[str, tuple[int, ...]] = {"video": (3, 16, 112, 112)}

MODELS = {
    "resnet18": Entry("ResNet-18", image(224), 8, quantized=("QDQ",)),
    "resnet50": Entry("ResNet-50", image(224), 8, quantized=("QDQ", "QOperator")),
    "mobilenet": Entry("MobileNetV2", image(224), 8, quantized=("QDQ",)),
    "efficientnet": Entry("EfficientNet-B0", image(224), 8),
    "shufflenet": Entry("ShuffleNetV2", image(224), 8),
    "densenet": Entry("DenseNet-121", image(224), 4),
    "convnext": Entry("ConvNeXt-T", image(224), 4),
    "vit": Entry("ViT-base", image(224), 2),
    "swin": Entry("Swin-T", image(224), 4),
    "yolo": Entry("A YOLO-like detector", image(640), 4, quantized=("QDQ",)),
    "deeplab": Entry("DeepLabV3 on MobileNetV3", image(512), 2),
    "segformer": Entry("SegFormer-B0", image(512), 2),
    "edsr": Entry("EDSR", image(128), 2),
    "unet": Entry("A diffusion U-Net", image(32), 4),
    "r3d": Entry("R3D-18", VIDEO, 2),
    "whisper": Entry("Whisper-tiny's encoder", {"features": (80, 3000)}, 2),
    "wav2vec2": Entry("wav2vec2-base, 2 s", {"samples": (32000,)}, 2),
    "lstm": Entry("A bidirectional LSTM", {"steps": (100, 128)}, 16),
    "bert": Entry("BERT-base, 128 tokens", {"ids": (128,)}, 4, quantized=("dynamic",)),
    "dlrm": Entry("DLRM", {"numbers": (13,), "ids": (26,)}, 256),
    "mlp": Entry("A tiny MLP", {"numbers": (32,)}, 256),
    "regnet": Entry("RegNetY-800MF", image(224), 8, aside=True, quantized=("QDQ",)),
    "inception": Entry("Inception v3", image(299), 4, aside=True, quantized=("QDQ",)),
    "mobilevit": Entry("MobileViT-S", image(256), 4, aside=True),
    "ssdlite": Entry("SSDlite", image(320), 4, aside=True),
    "stylizer": Entry("Fast style transfer", image(224), 2, aside=True),
    "vae": Entry("A diffusion VAE's decoder", {"latents": (4, 16, 16)}, 2, aside=True),
    "s3d": Entry("S3D", {"video": (3, 16, 224, 224)}, 2, aside=True),
    "hifigan": Entry("HiFi-GAN, 1 s", {"mels": (64, 80)}, 2, aside=True),
    "gru": Entry("A GRU", {"steps": (200, 40)}, 16, aside=True),
    "t5": Entry("T5-small's encoder, 128 tokens", {"ids": (128,)}, 8, aside=True),
}
