"""Exports models of the zoo, with random weights, by PyTorch's default exporter.

Usage: python -m zoo.export FOLDER NAME...
"""

import pathlib
import shutil
import sys
from collections.abc import Callable
from typing import Any

import diffusers
import timm
import torch
import transformers
from torch import Tensor, nn
from torchvision import models

from zoo import layers
from zoo.catalog import MODELS


class Part(nn.Module):
    """Gives the one result that `pick` makes with a model and an input."""

    def __init__(self, model: nn.Module, pick: Callable[[Any, Tensor], Tensor]) -> None:
        super().__init__()
        self.model, self.pick = model, pick

    def forward(self, x: Tensor) -> Tensor:
        return self.pick(self.model, x)


def first(model: nn.Module) -> nn.Module:
    return Part(model, lambda it, x: it(x)[0])


def ssdlite() -> nn.Module:
    def pick(model: Any, x: Tensor) -> Tensor:  # noqa: ANN401
        return torch.cat(list(model.head(list(model.backbone(x).values())).values()), 2)

    return Part(models.detection.ssdlite320_mobilenet_v3_large(weights_backbone=None), pick)


def unet() -> nn.Module:
    """DDPM's for CIFAR-10."""
    model = diffusers.UNet2DModel(
        block_out_channels=(128, 256, 256, 256),
        down_block_types=("DownBlock2D", "AttnDownBlock2D", "DownBlock2D", "DownBlock2D"),
        up_block_types=("UpBlock2D", "UpBlock2D", "AttnUpBlock2D", "UpBlock2D"),
        attention_head_dim=None,
    )
    return Part(model, lambda it, x: it(x, 500 + x[:, 0, 0, 0])[0])


def vae() -> nn.Module:
    """Stable Diffusion's."""
    return diffusers.AutoencoderKL(
        block_out_channels=(128, 256, 512, 512),
        down_block_types=("DownEncoderBlock2D",) * 4,
        up_block_types=("UpDecoderBlock2D",) * 4,
        layers_per_block=2,
    ).decoder


def deeplab() -> nn.Module:
    model = models.segmentation.deeplabv3_mobilenet_v3_large(weights_backbone=None)
    return Part(model, lambda it, x: it(x)["out"])


def whisper() -> nn.Module:
    sizes = {"d_model": 384, "encoder_layers": 4, "encoder_attention_heads": 6}
    return first(transformers.WhisperModel(transformers.WhisperConfig(**sizes)).encoder)


MAKERS: dict[str, Callable[[], nn.Module]] = {
    "resnet18": models.resnet18,
    "resnet50": models.resnet50,
    "mobilenet": models.mobilenet_v2,
    "efficientnet": models.efficientnet_b0,
    "shufflenet": models.shufflenet_v2_x1_0,
    "densenet": models.densenet121,
    "convnext": lambda: timm.create_model("convnext_tiny", ls_init_value=0.5),
    "vit": lambda: timm.create_model("vit_base_patch16_224"),
    "swin": lambda: timm.create_model("swin_tiny_patch4_window7_224"),
    "yolo": layers.Detector,
    "deeplab": deeplab,
    "segformer": lambda: first(
        transformers.SegformerForSemanticSegmentation(transformers.SegformerConfig(num_labels=150))
    ),
    "edsr": layers.Upscaler,
    "unet": unet,
    "r3d": models.video.r3d_18,
    "whisper": whisper,
    "wav2vec2": lambda: first(transformers.Wav2Vec2Model(transformers.Wav2Vec2Config())),
    "lstm": lambda: layers.Tagger(nn.LSTM(128, 256, 2, batch_first=True, bidirectional=True)),
    "bert": lambda: first(transformers.BertModel(transformers.BertConfig())),
    "dlrm": layers.Recommender,
    "mlp": lambda: layers.mlp(32, 64, 64, 10),
    "regnet": models.regnet_y_800mf,
    "inception": lambda: timm.create_model("inception_v3"),
    "mobilevit": lambda: timm.create_model("mobilevit_s"),
    "ssdlite": ssdlite,
    "stylizer": layers.Stylizer,
    "vae": vae,
    "s3d": models.video.s3d,
    "hifigan": lambda: transformers.SpeechT5HifiGan(
        transformers.SpeechT5HifiGanConfig(initializer_range=0.03)
    ),
    "gru": lambda: layers.Tagger(nn.GRU(40, 384, 3, batch_first=True)),
    "t5": lambda: first(
        transformers.T5EncoderModel(transformers.T5Config(attn_implementation="eager"))
    ),
}


def settle_norms(model: nn.Module, example: tuple[Tensor, ...]) -> None:
    """With their first statistics, the signal would die out in subnormal numbers."""
    norms = [it for it in model.modules() if isinstance(it, nn.modules.batchnorm._BatchNorm)]
    for norm in norms:
        norm.train().momentum = 1.0
    if norms:
        with torch.no_grad():
            model(*example)
        for norm in norms:
            norm.running_var += 0.1


def export(name: str, path: pathlib.Path) -> None:
    torch.manual_seed(0)
    model, inputs = MAKERS[name]().eval(), MODELS[name].inputs
    example = tuple(
        torch.randint(10_000, (2, *sizes)) if key == "ids" else torch.randn(2, *sizes)
        for key, sizes in inputs.items()
    )
    settle_norms(model, example)
    torch.onnx.export(
        model.eval(),
        example,
        path,
        input_names=list(inputs),
        output_names=["result"],
        dynamic_shapes=({0: "batch"},) * len(inputs),
        verbose=False,
    )


def main(folder: pathlib.Path, names: list[str]) -> None:
    for name in names:
        partial = folder / f"{name}.partial"
        shutil.rmtree(partial, ignore_errors=True)
        partial.mkdir(parents=True)
        export(name, partial / "model.onnx")
        partial.replace(folder / name)


if __name__ == "__main__":
    main(pathlib.Path(sys.argv[1]), sys.argv[2:])
