"""Inputs on which an artifact is compared with its source. Like the examples, they are valid."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ._export import Arrays, Axes, Export, Sizes

Point = dict[str, int]

# For each dimension, the most sizes with a bucket that are tried, and the most without.
_MOST_SIZES = 8
# How far past its largest bucket a batch is followed to a branch.
_MOST_ROWS = 1024


def is_float(array: NDArray[Any]) -> bool:
    return "float" in array.dtype.name or array.dtype.kind == "c"


def is_mask(array: NDArray[Any]) -> bool:
    """It has ones, and nothing but ones and zeros."""
    return bool((array == 1).any() and ((array == 1) | (array == 0)).all())


def points(export: Export, sizes: Sizes) -> list[Point]:
    """The smallest sizes and the largest, the examples' own, and others one dimension at a time."""
    least, most = ({name: pick(it) for name, it in sizes.dims.items()} for pick in (min, max))
    own = {
        dimension: export.examples[name].shape[axis]
        for name, axes in export.axes.items()
        for axis, dimension in axes.items()
    }
    # All ranges at their ends together could be more than the source can hold.
    own |= {it: min(max(own[it], least[it]), most[it]) for it in sizes.ranges}
    found = [least, most | {it: own[it] for it in sizes.ranges}]
    if not sizes.ranges and math.prod(map(len, sizes.dims.values())) <= 2 * _MOST_SIZES:
        every = itertools.product(*sizes.dims.values())
        found += [dict(zip(sizes.dims, it, strict=True)) for it in every]
    for name, buckets in sizes.dims.items():
        tried = _spread(sorted(buckets))
        if name in sizes.ranges:
            within = range(least[name], most[name] + 1)
            tried = _spread(within) + [
                it for it in (*export.turning_points, own[name] + 1) if it in within
            ]
        if name in sizes.batch or name in sizes.pad:
            is_batch = name in sizes.batch
            tried += _spread(
                [it for it in range(1, most[name] + 1 + is_batch) if it not in buckets]
            )
            reach = most[name] + _MOST_ROWS * is_batch
            tried += [it for it in (*export.turning_points, own[name]) if it <= reach]
        # The source may not take the smallest of the others.
        usual = {it: min(sizes.dims[it], key=lambda size: abs(size - own[it])) for it in least}
        usual |= {it: own[it] for it in sizes.ranges}
        found += [usual | {name: it} for it in tried]
    return [it for at, it in enumerate(found) if it not in found[:at]]


def _spread(sizes: Sequence[int]) -> list[int]:
    """The first few, where code often has special cases, and some evenly up to the last."""
    if len(sizes) <= _MOST_SIZES:
        return list(sizes)
    first, rest = list(sizes[:3]), sizes[3:]
    return first + [rest[round(it)] for it in np.linspace(0, len(rest) - 1, _MOST_SIZES - 3)]


def candidates(export: Export, point: Point, seed: int | None, is_padded: bool) -> Iterator[Arrays]:
    """The examples at these sizes, with other values if there is a seed. The likeliest come first.

    An integer may be an index or a length, and so too large for a smaller size.
    """
    arrays = {name: _resized(it, export.axes[name], point) for name, it in export.examples.items()}
    if seed is not None:
        rng = np.random.default_rng(seed)
        arrays = {name: _drawn(it, rng, is_padded) for name, it in arrays.items()}
    shrunk = {
        (old, point[dimension])
        for name, axes in export.axes.items()
        for axis, dimension in axes.items()
        if (old := export.examples[name].shape[axis]) > point[dimension]
    }
    integers = {name: it for name, it in arrays.items() if it.dtype.kind in "iu" and it.size}
    for name, array in integers.items():
        if bounds := [new for old, new in shrunk if array.max() <= old]:
            arrays[name] = np.asarray(np.minimum(array, min(max(min(bounds) - 1, 1), array.max())))
    yield arrays
    if integers:
        yield arrays | {name: np.zeros_like(it) for name, it in integers.items() if not is_mask(it)}


def _resized(example: NDArray[Any], axes: Axes, point: Point) -> NDArray[Any]:
    array = example
    for axis, dimension in axes.items():
        if not array.shape[axis]:
            array = np.ones([*array.shape[:axis], 1, *array.shape[axis + 1 :]], array.dtype)
        array = array.take(np.arange(point[dimension]), axis, mode="wrap")
    if array.shape[-1:] < example.shape[-1:] and array.ndim > 1 and is_mask(example):
        # What attention gives for a row that is wholly masked is not defined.
        array[~(array == 1).any(-1)] = 1
    return array


def _drawn(example: NDArray[Any], rng: np.random.Generator, is_padded: bool) -> NDArray[Any]:
    """Floats of the example's sign and scale, or its integers in another order. A mask stays."""
    is_constant = bool((example == example.flat[0]).all()) if example.size else True
    if is_mask(example) and (is_padded or not is_constant):
        return example
    if not is_float(example):
        values = rng.permutation(example.ravel()).reshape(example.shape)
    else:
        wide = example.astype("c16" if example.dtype.kind == "c" else "f8")
        if not (np.abs(wide) < 6e4).all():
            # It is a mask that is added.
            return example
        low, high = (wide.real.min(), wide.real.max()) if example.size else (0, 0)
        if is_constant:
            low, high = (low / 2, low) if example.size == 1 and low else (-2, 2)
        values = np.asarray(low + (high - low) * rng.random(example.shape))
        if example.dtype.kind == "c":
            values = values + 1j * rng.permutation(wide.imag.ravel()).reshape(example.shape)
    if example.ndim and not is_constant and (np.sort(example) == example).all():
        values = np.sort(values)
    return np.asarray(values).astype(example.dtype)
