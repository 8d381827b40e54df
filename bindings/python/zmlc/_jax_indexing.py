"""JAX's gathers, scatters and windows as ONNX nodes. An index follows JAX's rule, not ONNX's."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from ._onnx_writer import Size, Writer

Equation = Any


class _Places(NamedTuple):
    # For each addressed axis, the coordinate at each index and place of its window.
    coordinates: list[str]
    sizes: list[Size]
    is_inside: str
    # The operand's axes, with the addressed ones first.
    order: list[int]
    # For each axis of what those coordinates pick, that of the gather's result.
    result: list[int]


def _places(
    w: Writer, e: Equation, indices: str, numbers: Sequence[Any], extents: Sequence[Size]
) -> _Places:
    offsets, collapsed, indexed, paired, twins = numbers
    shape, batch = e.invars[0].aval.shape, list(e.invars[1].aval.shape[:-1])
    kept = [it for it in range(len(shape)) if it not in (*collapsed, *paired)]
    addressed = [*paired, *indexed, *(it for it in collapsed if it not in indexed)]
    addressed += [it for it in kept if it not in addressed and extents[it] != shape[it]]
    windows = [it for it in addressed if it in kept]
    rank, coordinates, checks = len(batch) + len(windows), [], [w.constant(True)]
    for axis in addressed:
        start = w.size(0)
        if axis in paired:
            start = w.iota(shape[axis], twins[paired.index(axis)], rank)
        elif axis in indexed:
            column = w("Gather", indices, w.size(indexed.index(axis)), axis=-1)
            given = w.reshape(w.cast(column, np.int64), batch + [1] * len(windows))
            start = w("Min", w("Max", given, start), w.size(shape[axis] - extents[axis]))
            checks.append(w("Equal", start, given))
        if axis in windows:
            start = w("Add", start, w.iota(extents[axis], len(batch) + windows.index(axis), rank))
        coordinates.append(start)
    rest = [it for it in kept if it not in windows]
    result = [it for it in range(len(batch) + len(kept)) if it not in offsets]
    result += [offsets[kept.index(it)] for it in windows + rest]
    sizes = batch + [extents[it] for it in windows]
    return _Places(coordinates, sizes, w.fold("And", checks), addressed + rest, result)


def _stacked(w: Writer, coordinates: list[str], sizes: list[Size]) -> str:
    whole = (w.reshape(w("Expand", it, w.sizes(sizes)), [*sizes, 1]) for it in coordinates)
    return w("Concat", *whole, axis=-1)


def gather(w: Writer, e: Equation, x: str, indices: str) -> str:
    at = _places(w, e, indices, e.params["dimension_numbers"], e.params["slice_sizes"])
    x = w.transpose(x, at.order)
    if len(at.coordinates) == 1:
        y = w("Gather", x, w("Expand", at.coordinates[0], w.sizes(at.sizes)))
    elif at.coordinates:
        y = w("GatherND", x, _stacked(w, at.coordinates, at.sizes))
    else:
        y = w("Expand", x, w.sizes(at.sizes + [1] * len(at.order)))
    if e.params["mode"].name == "FILL_OR_DROP":
        ones = [1] * (len(at.result) - len(at.sizes))
        is_inside = w.reshape(w("Expand", at.is_inside, w.sizes(at.sizes)), at.sizes + ones)
        y = w("Where", is_inside, y, w.constant(e.params["fill_value"], e.outvars[0].aval.dtype))
    return w.restore(y, at.result)


def scatter(w: Writer, e: Equation, x: str, indices: str, updates: str) -> str:
    numbers, shape = e.params["dimension_numbers"], e.invars[0].aval.shape
    own = iter(e.invars[2].aval.shape[it] for it in numbers[0])
    extents = [1 if it in (*numbers[1], *numbers[3]) else next(own) for it in range(len(shape))]
    at = _places(w, e, indices, numbers, extents)
    if not at.coordinates:
        raise NotImplementedError("a scatter without coordinates")
    # What is to be dropped goes to one more row.
    rows, (first, *others) = shape[at.order[0]], at.coordinates
    if e.params["mode"].name != "CLIP":
        first = w("Where", at.is_inside, first, w.size(rows))
    longer = w("Pad", w.transpose(x, at.order), w.sizes([0, 1]), "", w.sizes([0]))
    how = e.primitive.name[len("scatter-") :] or "none"
    places, updates = _stacked(w, [first, *others], at.sizes), w.transpose(updates, at.result)
    y = w("ScatterND", longer, places, updates, reduction=how)
    return w.restore(w.slice(y, [0], [rows], [1]), at.order)


def _positions(w: Writer, e: Equation, axis: int, start: str, count: Size) -> str:
    """Those of a part that is moved back inside its axis."""
    last = w.size(e.invars[0].aval.shape[axis] - count)
    first = w("Min", w("Max", w.cast(start, np.int64), w.size(0)), last)
    return w("Add", first, w.iota(count, 0, 1))


def dynamic_slice(w: Writer, e: Equation, x: str, *starts: str) -> str:
    for axis, count in enumerate(e.outvars[0].aval.shape):
        if count != e.invars[0].aval.shape[axis]:
            x = w("Gather", x, _positions(w, e, axis, starts[axis], count), axis=axis)
    return x


def dynamic_update_slice(w: Writer, e: Equation, x: str, update: str, *starts: str) -> str:
    whole, part = (it.aval.shape for it in e.invars[:2])
    axes = [it for it in range(len(whole)) if part[it] != whole[it]]
    if not axes:
        return update
    order, sizes = (
        axes + [it for it in range(len(whole)) if it not in axes],
        [part[it] for it in axes],
    )
    coordinates = [
        w.reshape(
            _positions(w, e, axis, starts[axis], part[axis]),
            [part[axis] if it == axis else 1 for it in axes],
        )
        for axis in axes
    ]
    places = _stacked(w, coordinates, sizes)
    return w.restore(
        w("ScatterND", w.transpose(x, order), places, w.transpose(update, order)), order
    )


def padded(
    w: Writer, x: str, shape: Sequence[Size], fill: str, amounts: Sequence[Sequence[Size]]
) -> str:
    """Each axis has an amount before, after, and between its elements."""
    sizes, low, high = list(shape), [it[0] for it in amounts], [it[1] for it in amounts]
    for axis, (_, _, between) in enumerate(amounts):
        if between != 0:
            spread = w.reshape(x, [*sizes[: axis + 1], 1, *sizes[axis + 1 :]])
            spread = w("Pad", spread, w.sizes([0, between]), fill, w.sizes([axis + 1]))
            sizes[axis], high[axis] = sizes[axis] * (between + 1), high[axis] - between
            x = w.reshape(spread, sizes)
    return w("Pad", x, w.sizes(low + high), fill) if any(it != 0 for it in low + high) else x


def _own_padding(
    w: Writer,
    x: str,
    shape: Sequence[Size],
    fill: str,
    pads: Sequence[Sequence[Size]],
    spreads: Sequence[int],
    most: Sequence[int],
) -> tuple[str, list[int]]:
    """For an image. Adds what a node's `pads` cannot state, and gives those."""
    is_plain = [
        spread == 1 and all(isinstance(it, int | np.integer) and 0 <= it < end for it in pair)
        for pair, spread, end in zip(pads, spreads, most, strict=True)
    ]
    added = [
        (0, 0, 0) if plain else (*pair, it - 1)
        for plain, pair, it in zip(is_plain, pads, spreads, strict=True)
    ]
    own = [
        int(pair[side]) if plain else 0
        for side in (0, 1)
        for plain, pair in zip(is_plain, pads, strict=True)
    ]
    return padded(w, x, shape, fill, [(0, 0, 0)] * 2 + added), own


def conv_general_dilated(w: Writer, e: Equation, x: str, kernel: str) -> str:
    p, (given, _), dtype = e.params, e.invars, e.outvars[0].aval.dtype
    image, taps, result = p["dimension_numbers"]
    if p["batch_group_count"] != 1:
        raise NotImplementedError("a convolution with `batch_group_count`")
    x, kernel = (
        w.transpose(w.cast(it, dtype), order) for it, order in ((x, image), (kernel, taps))
    )
    shape, zero = [given.aval.shape[it] for it in image], w.constant(0, dtype)
    x, pads = _own_padding(
        w, x, shape, zero, p["padding"], p["lhs_dilation"], [1 << 31] * (len(image) - 2)
    )
    y = w(
        "Conv",
        x,
        kernel,
        pads=pads,
        strides=p["window_strides"],
        dilations=p["rhs_dilation"],
        group=p["feature_group_count"],
    )
    return w.restore(y, result)


def reduce_window(w: Writer, e: Equation, x: str) -> str:
    p, aval, kind = e.params, e.invars[0].aval, e.primitive.name.rpartition("_")[2]
    keys = "window_dimensions", "window_strides", "window_dilation", "base_dilation", "padding"
    each = list(zip(*(p[key] for key in keys), strict=True))
    axes = [at for at, it in enumerate(each) if it != (1, 1, 1, 1, (0, 0))]
    if not axes:
        return x
    if np.dtype(aval.dtype).kind in "iub":
        raise NotImplementedError("a window over integers")
    others = [it for it in range(aval.ndim) if it not in axes]
    taps, strides, dilations, spreads, pads = zip(*(each[it] for it in axes), strict=True)
    shape = [aval.shape[it] for it in others + axes]
    x = w.transpose(w("Neg", x) if kind == "min" else x, others + axes)
    if len(others) != 2:
        shape = [np.prod(shape[: len(others)], initial=1, dtype=object), 1, *shape[len(others) :]]
        x = w.reshape(x, shape)
    fill = w.constant(0 if kind == "sum" else -np.inf, aval.dtype)
    x, own = _own_padding(w, x, shape, fill, pads, spreads, taps)
    options = {"kernel_shape": taps, "strides": strides, "dilations": dilations, "pads": own}
    if kind == "sum":
        y = w(
            "Mul",
            w("AveragePool", x, count_include_pad=1, **options),
            w.constant(np.prod(taps), aval.dtype),
        )
    else:
        y = w("MaxPool", x, **options)
    y = w.reshape(y, [e.outvars[0].aval.shape[it] for it in others + axes])
    return w.restore(w("Neg", y) if kind == "min" else y, others + axes)
