"""The slower ways to an array, which `_native` calls."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from ._errors import ArgumentError

_HOST = (1, 0)


def dtype_named(name: str) -> np.dtype[Any]:
    if hasattr(np, name):
        return np.dtype(name)
    try:
        import ml_dtypes
    except ImportError:
        raise ArgumentError(f"NumPy has no {name}\n  help: pip install ml_dtypes") from None
    return np.dtype(getattr(ml_dtypes, name))


def row_major(array: NDArray[Any]) -> NDArray[Any]:
    return array.astype(array.dtype.newbyteorder("="), order="C")


def array_or_capsule(value: Any, expected: str | None) -> object:  # noqa: ANN401
    """Only Python's own numbers, and lists of them, are converted to the `expected` dtype."""
    if hasattr(value, "__dlpack__"):
        if hasattr(value, "resolve_neg"):
            # PyTorch may have only noted a negation or a conjugation, which DLPack would lose.
            value = value.detach().resolve_conj().resolve_neg()
        return _capsule(value)
    try:
        array = np.asarray(value)
        if expected is None or type(value) not in (bool, int, float, complex, list, tuple):
            return array
        dtype = dtype_named(expected)
        kinds = "b" if expected == "bool" else "biu" if "int" in expected else "biuf"
        if array.size and array.dtype.kind not in kinds + "c" * (dtype.kind == "c"):
            raise ArgumentError(f"it must be {expected}, but is {array.dtype.name}")
        # From Python's numbers, so that an integer out of range is an error.
        return np.asarray(array.tolist(), dtype).reshape(array.shape)
    except (OverflowError, ValueError) as cause:
        raise ArgumentError(str(cause)) from None


def _capsule(value: Any) -> object:  # noqa: ANN401
    try:
        is_here = tuple(value.__dlpack_device__()) == _HOST
        return value.__dlpack__(max_version=(1, 0), dl_device=None if is_here else _HOST)
    except TypeError:
        # It is from before DLPack 1.0.
        return value.__dlpack__()
    except BufferError as cause:
        raise ArgumentError(str(cause)) from None
