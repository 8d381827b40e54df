"""ResNet-50 in f32: its speed beside ONNX Runtime, and its memory."""

import pathlib
from collections.abc import Iterator

from safetensors.numpy import load_file

from driver.models import compiled, download, tiny_artifact
from driver.network import Network
from driver.onnx_file import Graph
from driver.report import Check, Result
from driver.sides import Bench, peak_resident

RESNET = "microsoft/resnet-50"
DEPTHS = (3, 4, 6, 3)


def bottleneck(graph: Graph, x: str, block: str, stride: int) -> str:
    y = graph.op("Relu", graph.conv_norm(x, f"{block}.layer.0"))
    y = graph.op("Relu", graph.conv_norm(y, f"{block}.layer.1", stride))
    y = graph.conv_norm(y, f"{block}.layer.2")
    if f"{block}.shortcut.convolution.weight" in graph.weights:
        x = graph.conv_norm(x, f"{block}.shortcut", stride)
    return graph.op("Relu", graph.op("Add", y, x))


def forward(graph: Graph, pixels: str) -> str:
    x = graph.op("Relu", graph.conv_norm(pixels, "resnet.embedder.embedder", 2))
    x = graph.op("MaxPool", x, kernel_shape=[3, 3], strides=[2, 2], pads=[1, 1, 1, 1])
    for stage, depth in enumerate(DEPTHS):
        for n in range(depth):
            stride = 2 if stage > 0 and n == 0 else 1
            x = bottleneck(graph, x, f"resnet.encoder.stages.{stage}.layers.{n}", stride)
    return graph.classifier(x, "classifier.1")


def peak_megabytes(bench: Bench, artifact: pathlib.Path, inputs: pathlib.Path) -> float:
    flags = ("--input", inputs, "--runs", 5, "--strict")
    return peak_resident(bench.zmlc, "bench", artifact, *flags)[0] / 1e6


def model(bench: Bench) -> tuple[pathlib.Path, pathlib.Path]:
    """The artifact, and its weights."""
    folder = download(RESNET, "config.json", "preprocessor_config.json", "model.safetensors")
    return compiled(bench, folder, "resnet50", "--batches", "1,8"), folder / "model.safetensors"


def resnet(bench: Bench) -> Iterator[Result]:
    artifact, weights = model(bench)
    size = sum(array.nbytes for array in load_file(weights).values()) / 1e6
    for batch in (1, 8):
        shape = (batch, 3, 224, 224)
        network = Network(f"resnet50-{batch}", weights, forward, "pixel_values", shape)
        yield network.beside(bench, artifact, f"ResNet-50, batch {batch}", goal=1.05, aim=1.5)
        if not bench.held:
            own = peak_megabytes(bench, *tiny_artifact(bench))
            peak = peak_megabytes(bench, artifact, network.inputs())
            basis = f"twice {size:.0f} MB of weights, and the {own:.0f} MB of a tiny artifact"
            yield Check(f"Peak memory, ResNet-50, batch {batch}", peak, 2 * size + own, basis, "MB")
