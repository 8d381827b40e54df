"""The encoder of src/whisper.rs, at whisper-tiny's sizes, beside ONNX Runtime."""

from collections.abc import Iterator

import numpy as np

from driver.models import exported
from driver.network import Network
from driver.onnx_file import Graph
from driver.random_weights import RandomWeights, kept
from driver.report import Result
from driver.sides import Bench

MELS, FRAMES, LAYERS, WIDTH, HEADS = 80, 3000, 4, 384, 6
LENGTH, HEAD_WIDTH = FRAMES // 2, WIDTH // HEADS


def draw(weights: RandomWeights) -> None:
    weights.product("conv1", WIDTH, MELS, 3, gain=2)
    weights.product("conv2", WIDTH, WIDTH, 3, gain=2)
    weights.normal("positions", (LENGTH, WIDTH), 0.5)
    for layer in (f"layers.{n}" for n in range(LAYERS)):
        weights.layer_norm(f"{layer}.attention_norm", WIDTH)
        for name in ("query", "key", "value", "output"):
            weights.product(f"{layer}.{name}", WIDTH, WIDTH, bias=name != "key")
        weights.layer_norm(f"{layer}.mlp_norm", WIDTH)
        weights.product(f"{layer}.up", 4 * WIDTH, WIDTH)
        weights.product(f"{layer}.down", WIDTH, 4 * WIDTH)
    weights.layer_norm("norm", WIDTH)


def attention(graph: Graph, x: str, layer: str) -> str:
    def heads(y: str, *order: int) -> str:
        split = graph.op("Reshape", y, np.array([1, LENGTH, HEADS, HEAD_WIDTH]))
        return graph.op("Transpose", split, perm=order)

    q, k, v = (graph.linear(x, f"{layer}.{name}") for name in ("query", "key", "value"))
    q = graph.op("Mul", q, HEAD_WIDTH**-0.5)
    scores = graph.op("MatMul", heads(q, 0, 2, 1, 3), heads(k, 0, 2, 3, 1))
    mixed = graph.op("MatMul", graph.op("Softmax", scores, axis=-1), heads(v, 0, 2, 1, 3))
    mixed = graph.op("Transpose", mixed, perm=[0, 2, 1, 3])
    return graph.linear(graph.op("Reshape", mixed, np.array([1, LENGTH, WIDTH])), f"{layer}.output")


def forward(graph: Graph, features: str) -> str:
    x = graph.gelu(graph.conv(graph.gelu(graph.conv(features, "conv1")), "conv2", 2))
    x = graph.op("Add", graph.op("Transpose", x, perm=[0, 2, 1]), graph.weights["positions"])
    for layer in (f"layers.{n}" for n in range(LAYERS)):
        normed = graph.layer_norm(x, f"{layer}.attention_norm")
        x = graph.op("Add", x, attention(graph, normed, layer))
        wide = graph.gelu(graph.linear(graph.layer_norm(x, f"{layer}.mlp_norm"), f"{layer}.up"))
        x = graph.op("Add", x, graph.linear(wide, f"{layer}.down"))
    return graph.layer_norm(x, "norm")


def whisper(bench: Bench) -> Iterator[Result]:
    weights = kept("whisper", draw)
    network = Network("whisper", weights, forward, "input_features", (1, MELS, FRAMES))
    yield network.beside(bench, exported(bench, weights), "Whisper-tiny's encoder", goal=1.0)
