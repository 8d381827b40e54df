"""Writing an ONNX graph whose sizes are JAX's symbolic ones."""

from __future__ import annotations

import ast
import functools
import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
import onnx
from numpy.typing import DTypeLike
from onnx import helper, numpy_helper

# A number, or an expression of JAX's.
Size = Any
LAST = (1 << 63) - 1


class Writer:
    """A value is its name in the graph."""

    def __init__(self, symbols: dict[str, tuple[str, int]]) -> None:
        # For each symbol, an input and an axis that have it.
        self.symbols = symbols
        self.nodes: list[onnx.NodeProto] = []
        self.stored: list[onnx.TensorProto] = []
        self.numbers = itertools.count()
        # Names the nodes, for messages.
        self.origin = ""

    def name(self) -> str:
        return f"%{next(self.numbers)}"

    def several(
        self, operator: str, inputs: Iterable[str], count: int, **rest: object
    ) -> list[str]:
        names = [self.name() for _ in range(count)]
        self.nodes.append(helper.make_node(operator, list(inputs), names, self.origin, **rest))
        return names

    def __call__(self, operator: str, *inputs: str, **attributes: object) -> str:
        return self.several(operator, inputs, 1, **attributes)[0]

    def constant(self, value: object, dtype: DTypeLike | None = None, name: str = "") -> str:
        self.stored.append(numpy_helper.from_array(np.asarray(value, dtype), name or self.name()))
        return str(self.stored[-1].name)

    def cast(self, x: str, dtype: object) -> str:
        return self("Cast", x, to=element(dtype), saturate=0)

    def size(self, size: Size) -> str:
        """An i64 scalar."""
        return self._computed(ast.parse(str(size).replace("^", "**"), mode="eval").body)

    def sizes(self, sizes: Iterable[Size]) -> str:
        """An i64 vector."""
        listed = list(sizes)
        if all(isinstance(it, int | np.integer) for it in listed):
            return self.constant(listed, np.int64)
        return self("Concat", *(self.reshape(self.size(it), [1]) for it in listed), axis=0)

    def _computed(self, node: ast.expr) -> str:
        match node:
            case ast.Constant(number):
                return self.constant(number, np.int64)
            case ast.Name(symbol):
                array, axis = self.symbols[symbol]
                return self("Gather", self("Shape", array), self.size(axis))
            case ast.UnaryOp(ast.USub(), x):
                return self("Neg", self._computed(x))
            case ast.BinOp(a, operator, b):
                name = type(operator).__name__.replace("Mult", "Mul")
                return self(name, self._computed(a), self._computed(b))
            case ast.Call(ast.Name("floordiv"), pair):
                whole, by = map(self._computed, pair)
                return self("Div", self("Sub", whole, self("Mod", whole, by)), by)
            case ast.Call(ast.Name("mod" | "max" | "min" as name), pair):
                return self(name.title(), *map(self._computed, pair))
        raise NotImplementedError(f"the size {ast.unparse(node)}")

    def reshape(self, x: str, sizes: Iterable[Size]) -> str:
        return self("Reshape", x, self.sizes(sizes), allowzero=1)

    def transpose(self, x: str, order: Sequence[int]) -> str:
        return x if list(order) == sorted(order) else self("Transpose", x, perm=list(order))

    def restore(self, x: str, order: Sequence[int]) -> str:
        """Undoes `transpose`."""
        return self.transpose(x, np.argsort(order).tolist())

    def slice(
        self, x: str, starts: Sequence[Size], ends: Sequence[Size], steps: Sequence[int]
    ) -> str:
        return self("Slice", x, *map(self.sizes, (starts, ends, range(len(starts)), steps)))

    def iota(self, count: Size, axis: int, rank: int) -> str:
        """i64 positions along one of so many axes."""
        numbers = self("Range", self.size(0), self.size(count), self.size(1))
        return self.reshape(numbers, [count if it == axis else 1 for it in range(rank)])

    def fold(self, operator: str, values: Iterable[str]) -> str:
        return functools.reduce(lambda a, b: self(operator, a, b), values)

    def block(self, count: int, body: Callable[[list[str]], list[str]]) -> onnx.GraphProto:
        """A subgraph of so many inputs."""
        outer, self.nodes = self.nodes, []
        inputs = [self.name() for _ in range(count)]
        outputs = [self("Identity", it) for it in body(inputs)]
        nodes, self.nodes = self.nodes, outer
        return helper.make_graph(nodes, "block", untyped(inputs), untyped(outputs))


def element(dtype: Any) -> int:  # noqa: ANN401
    if not isinstance(dtype, np.dtype | type) or np.dtype(dtype).kind == "c":
        raise NotImplementedError(f"the type {dtype}")
    return int(helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))


def untyped(names: Iterable[str]) -> list[onnx.ValueInfoProto]:
    return [helper.make_empty_tensor_value_info(it) for it in names]
