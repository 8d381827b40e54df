"""Python functions as custom ops."""

from __future__ import annotations

import json
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from ._arrays import dtype_named
from ._errors import ArgumentError

if TYPE_CHECKING:
    from numpy.typing import NDArray

# A dtype's name, sizes, and a copy of the elements.
Copy = tuple[str, list[int], bytearray]


class CustomOp(NamedTuple):
    """Serves the op that was traced with this name and version, on the CPU.

    `function(inputs, outputs, attributes)` gets two lists of NumPy arrays and the op's attributes,
    and fills the outputs. They start as zeros or, if their indices are `in_place`, as their old
    values. It may run on any thread, and must not call a model.
    """

    name: str
    function: Callable[[list[NDArray[Any]], list[NDArray[Any]], Any], None]
    version: int = 1
    in_place: Sequence[int] = ()


def native(op: CustomOp) -> tuple[str, int, int, object]:
    if not isinstance(op, CustomOp) or not callable(op.function):
        raise ArgumentError(f"`ops` takes a list of `CustomOp`s with functions, and not {op!r}")
    if not 0 <= op.version < 1 << 32 or not all(0 <= it < 64 for it in op.in_place):
        raise ArgumentError(f"the version or an index in `in_place` of {op.name!r} is out of range")

    def body(inputs: list[Copy], outputs: list[Copy], attributes: str) -> list[bytes]:
        read, written = (
            [np.frombuffer(data, dtype_named(name)).reshape(sizes) for name, sizes, data in side]
            for side in (inputs, outputs)
        )
        given = list(written)
        returned: object = op.function(read, given, json.loads(attributes))
        if returned is not None or [*map(id, given)] != [*map(id, written)]:
            raise TypeError("an op must fill its outputs, as in `outputs[0][...] = result`")
        return [bytes(data) for _, _, data in outputs]

    return op.name, op.version, sum({1 << it for it in op.in_place}), body
