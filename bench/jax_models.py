"""Models as a user of JAX writes them, which zmlc is given as StableHLO."""

from collections.abc import Callable

import jax
import numpy as np
from jax import Array, lax

Weights = dict[str, Array]
Shapes = dict[str, tuple[int, ...]]

# For each block of the convolutional net, its channels at the output and its stride.
STEM, BLOCKS = 32, ((64, 1), (128, 2), (128, 1), (256, 2), (256, 1), (512, 2), (512, 1))
STEPS = 8
WIDTH, HEADS = 384, 6


def conv(x: Array, w: Array, stride: int = 1, groups: int = 1) -> Array:
    axes = ("NHWC", "HWIO", "NHWC")
    return lax.conv_general_dilated(
        x, w, (stride, stride), "SAME", dimension_numbers=axes, feature_group_count=groups
    )


def depthwise_shapes() -> Shapes:
    filters, channels = {"stem": (3, 3, 3, STEM)}, STEM
    for n, (out, _) in enumerate(BLOCKS):
        filters |= {f"depthwise{n}": (3, 3, 1, channels), f"pointwise{n}": (1, 1, channels, out)}
        channels = out
    biases = {f"{name}_bias": shape[-1:] for name, shape in filters.items()}
    return {**filters, **biases, "classifier": (channels, 1000)}


def depthwise(weights: Weights, x: Array) -> Array:
    def layer(x: Array, name: str, stride: int = 1, groups: int = 1) -> Array:
        return jax.nn.relu6(conv(x, weights[name], stride, groups) + weights[f"{name}_bias"])

    x = layer(x, "stem", 2)
    for n, (_, stride) in enumerate(BLOCKS):
        x = layer(layer(x, f"depthwise{n}", stride, x.shape[-1]), f"pointwise{n}")
    return x.mean((1, 2)) @ weights["classifier"]


def loop(weights: Weights, x: Array) -> Array:
    def step(_: Array, x: Array) -> Array:
        return jax.nn.relu(conv(x, weights["filter"]) + weights["bias"])

    return lax.fori_loop(0, STEPS, step, x)


def transformer_shapes() -> Shapes:
    matrices = dict.fromkeys(("query", "key", "value", "out"), (WIDTH, WIDTH))
    matrices |= {"up": (WIDTH, 4 * WIDTH), "down": (4 * WIDTH, WIDTH)}
    biases = {f"{name}_bias": shape[-1:] for name, shape in matrices.items()}
    norms = dict.fromkeys(("first", "first_bias", "second", "second_bias"), (WIDTH,))
    return {**matrices, **biases, **norms}


def transformer(weights: Weights, x: Array) -> Array:
    def dense(x: Array, name: str) -> Array:
        return x @ weights[name] + weights[f"{name}_bias"]

    def norm(x: Array, name: str) -> Array:
        return jax.nn.standardize(x) * (1 + weights[name]) + weights[f"{name}_bias"]

    normed, heads = norm(x, "first"), (*x.shape[:2], HEADS, -1)
    q, k, v = (dense(normed, name).reshape(heads) for name in ("query", "key", "value"))
    x += dense(jax.nn.dot_product_attention(q, k, v).reshape(x.shape), "out")
    return x + dense(jax.nn.gelu(dense(norm(x, "second"), "up")), "down")


# Each with the shapes of its weights and of its input.
MODELS: dict[str, tuple[Callable[[Weights, Array], Array], Shapes, tuple[int, ...]]] = {
    "depthwise": (depthwise, depthwise_shapes(), (1, 224, 224, 3)),
    "loop": (loop, {"filter": (3, 3, 64, 64), "bias": (64,)}, (1, 56, 56, 64)),
    "transformer": (transformer, transformer_shapes(), (8, 128, WIDTH)),
}


def draw(name: str) -> tuple[dict[str, np.ndarray], np.ndarray]:
    """A model's weights and input. The weights keep the variance of what passes a ReLU."""
    _, shapes, input_shape = MODELS[name]
    rng = np.random.default_rng(0)

    def weight(shape: tuple[int, ...]) -> np.ndarray:
        deviation = (2 / int(np.prod(shape[:-1]))) ** 0.5 if len(shape) > 1 else 0.1
        return rng.standard_normal(shape, np.float32) * deviation

    weights = {name: weight(shape) for name, shape in shapes.items()}
    return weights, rng.standard_normal(input_shape, np.float32)
