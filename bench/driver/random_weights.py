"""Random weights, scaled so that activations keep about their size from layer to layer."""

import math
import pathlib
from collections.abc import Callable

import numpy as np
from safetensors.numpy import save_file

from driver.onnx_file import Arrays


class RandomWeights:
    def __init__(self) -> None:
        self.rng = np.random.default_rng(0)
        self.arrays: Arrays = {}

    def normal(self, name: str, shape: tuple[int, ...], spread: float, mean: float = 0) -> None:
        self.arrays[name] = self.rng.normal(mean, spread, shape).astype(np.float32)

    def product(self, layer: str, *shape: int, gain: float = 1, bias: bool = True) -> None:
        """A linear layer or a convolution, outputs first, that scales variance by `gain`."""
        self.normal(f"{layer}.weight", shape, math.sqrt(gain / math.prod(shape[1:])))
        if bias:
            self.normal(f"{layer}.bias", shape[:1], 0.1)

    def layer_norm(self, layer: str, size: int) -> None:
        self.normal(f"{layer}.weight", (size,), 0.1, mean=1)
        self.normal(f"{layer}.bias", (size,), 0.1)

    def conv_norm(self, layer: str, *shape: int, gain: float) -> None:
        self.product(f"{layer}.convolution", *shape, gain=gain, bias=False)
        for part, mean in (("weight", 1), ("bias", 0), ("running_mean", 0), ("running_var", 1)):
            self.normal(f"{layer}.normalization.{part}", shape[:1], 0.1, mean)


def kept(name: str, draw: Callable[[RandomWeights], None]) -> pathlib.Path:
    """The file of these weights, which later runs reuse."""
    path = pathlib.Path(f"{name}.safetensors")
    if not path.exists():
        weights, partial = RandomWeights(), path.with_suffix(".partial")
        draw(weights)
        save_file(weights.arrays, partial)
        partial.replace(path)
    return path
