"""The MobileNetV2 of src/mobilenet.rs with random weights, beside ONNX Runtime."""

from collections.abc import Iterator

from driver.models import exported
from driver.network import Network
from driver.onnx_file import Graph
from driver.random_weights import RandomWeights, kept
from driver.report import Result
from driver.sides import Bench

STEM, HEAD, CLASSES, EXPANSION = 32, 1280, 1000, 6
# Each stage's channels, its number of blocks, and the stride of its first block.
STAGES = ((16, 1, 1), (24, 2, 2), (32, 3, 2), (64, 4, 2), (96, 3, 1), (160, 3, 2), (320, 1, 1))


def blocks() -> Iterator[tuple[str, int, int, int, int]]:
    """Each block's name, its channels at the input, inside and at the output, and its stride."""
    layout = [(out, 1 if n else stride) for out, count, stride in STAGES for n in range(count)]
    channels = STEM
    for n, (out, stride) in enumerate(layout):
        yield f"blocks.{n}", channels, channels * (EXPANSION if n else 1), out, stride
        channels = out


def draw(weights: RandomWeights) -> None:
    # A gain of 2 makes up for the half that an activation removes.
    weights.conv_norm("stem", STEM, 3, 3, 3, gain=2)
    for block, channels, wide, out, _ in blocks():
        if wide != channels:
            weights.conv_norm(f"{block}.expand", wide, channels, 1, 1, gain=2)
        weights.conv_norm(f"{block}.depthwise", wide, 1, 3, 3, gain=2)
        weights.conv_norm(f"{block}.project", out, wide, 1, 1, gain=0.7)
    weights.conv_norm("head", HEAD, STAGES[-1][0], 1, 1, gain=2)
    weights.product("classifier", CLASSES, HEAD)


def forward(graph: Graph, pixels: str) -> str:
    def activated(x: str, layer: str, stride: int = 1, groups: int = 1) -> str:
        return graph.op("Clip", graph.conv_norm(x, layer, stride, groups), 0.0, 6.0)

    x = activated(pixels, "stem", 2)
    for block, channels, wide, out, stride in blocks():
        y = x if wide == channels else activated(x, f"{block}.expand")
        y = graph.conv_norm(activated(y, f"{block}.depthwise", stride, wide), f"{block}.project")
        x = graph.op("Add", x, y) if stride == 1 and out == channels else y
    return graph.classifier(activated(x, "head"), "classifier")


def mobilenet(bench: Bench) -> Iterator[Result]:
    weights = kept("mobilenet", draw)
    network = Network("mobilenet", weights, forward, "pixel_values", (1, 3, 224, 224))
    yield network.beside(bench, exported(bench, weights), "MobileNetV2, batch 1", goal=1.0, aim=1.5)
