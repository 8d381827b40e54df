"""Running an artifact beside the module or function that it was compiled from."""

from __future__ import annotations

import functools
import logging
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from . import _native
from ._errors import CompileError, Error
from ._export import Arrays, Export, Sizes
from ._probes import Point, candidates, is_float, is_mask, points
from ._runner import running

Results = list[NDArray[Any]]


class _Precision(NamedTuple):
    # How far a value may be off, as in `zmlc check`.
    tolerance: float
    # About one unit in the last place.
    step: float


_F32 = _Precision(1e-3, 1e-6)
_NARROW = {
    "float8": _Precision(2.5e-1, 1e-1),
    "bfloat16": _Precision(1e-1, 8e-3),
    "float16": _Precision(2e-2, 1e-3),
}
# For each precision, the floats that are about as coarse.
_ASKED = {"int8": "float8", "fp8": "float8", "bf16": "bfloat16", "f16": "float16"}


def compare(
    artifact: Path,
    export: Export,
    sizes: Sizes,
    fix: str | os.PathLike[str] | None,
    source: str,
    asked: str | None,
) -> None:
    """Raises if it differs from `source` on the examples or on other values, at any size tried."""
    fixed = {} if fix is None else _native.read_arrays(fix)
    fixed = {name: it for name, it in fixed.items() if name in export.examples}
    dtypes = export.dtypes | {it.dtype.name for it in export.examples.values()}
    dtypes |= {it for name, it in _ASKED.items() if name == asked}
    narrow = (it for name, it in _NARROW.items() if any(each.startswith(name) for each in dtypes))
    precision, tried, compared = next(narrow, _F32), points(export, sizes), 0
    # Other values come first, in case the source learns something from its first input.
    cases: list[tuple[Point, int | None]] = [(it, seed) for seed, it in enumerate(tried)]
    cases += [(it, None) for it in tried if it in tried[:2] or _has_sizes(export, it)]
    failure = None
    with running(artifact) as call, np.errstate(all="ignore"):
        for point, seed in cases:
            is_padded = any(point[it] not in sizes.dims[it] for it in sizes.pad)
            for inputs in (it | fixed for it in candidates(export, point, seed, is_padded)):
                try:
                    expected = export.call(inputs)
                except Exception as cause:
                    # It refuses these, so there is no right answer.
                    failure = cause
                    continue
                compared += 1
                if problem := _problem(call, export, inputs, expected, precision):
                    where = "".join(f", with {name} = {size}" for name, size in point.items())
                    values = "the examples' values" if seed is None else "other values"
                    raise CompileError(
                        f"the artifact differs from {source}, and was not written\n"
                        f"  on {values}{where}: {problem}\n"
                        "  help: look for state, random numbers, a Python branch on a size, or a "
                        "`pad` or `batch` that does not hold"
                    )
                break
    if not compared:
        raise CompileError(f"{source} fails at every size that was tried: {failure}") from failure
    logging.getLogger("zmlc").info("it agrees with %s on %d inputs", source, compared)


def _has_sizes(export: Export, point: Point) -> bool:
    return all(
        export.examples[name].shape[axis] == point[dimension]
        for name, axes in export.axes.items()
        for axis, dimension in axes.items()
    )


def _problem(
    call: Callable[[Arrays], Results],
    export: Export,
    inputs: Arrays,
    expected: Results,
    precision: _Precision,
) -> str | None:
    try:
        results = call(inputs)
    except Error as error:
        return f"it fails: {error}"
    # Taps come after the source's own results.
    if len(results) < len(expected):
        return f"it has {len(results)} result(s) instead of {len(expected)}"
    nearby = functools.cache(lambda: _nearby_results(export, inputs, expected, precision))
    for at, (ours, theirs) in enumerate(zip(results, expected, strict=False)):
        if ours.shape != theirs.shape:
            return f"result {at} has the shape {ours.shape} instead of {theirs.shape}"
        if not _beyond(ours, theirs, precision).any():
            continue
        # No two programs agree where the last bit of an input moves the result, as at a tie.
        noise = max((_gaps(it[at], theirs).max() for it in nearby()), default=0)
        if (wrong := _beyond(ours, theirs, precision) & ~(_gaps(ours, theirs) <= 4 * noise)).any():
            place = tuple(np.argwhere(wrong)[0].tolist())
            return f"result {at} has {ours[place]} at {list(place)} instead of {theirs[place]}"
    return None


def _nearby_results(
    export: Export, inputs: Arrays, expected: Results, precision: _Precision
) -> list[Results]:
    """The source's for inputs that differ only by rounding. None if it does not repeat itself."""
    again, rng = export.call(inputs), np.random.default_rng(0)

    def is_alike(results: Results) -> bool:
        return [it.shape for it in results] == [it.shape for it in expected]

    def nudged(array: NDArray[Any]) -> NDArray[Any]:
        if not is_float(array) or is_mask(array):
            return array
        factors = 1 + precision.step * rng.choice([-1, 1], array.shape)
        return np.asarray(_wide(array) * factors).astype(array.dtype)

    if not is_alike(again) or any(_gaps(*it).any() for it in zip(again, expected, strict=True)):
        return []
    nearby = (export.call({name: nudged(it) for name, it in inputs.items()}) for _ in range(4))
    return list(filter(is_alike, nearby))


def _wide(array: NDArray[Any]) -> NDArray[Any]:
    return array.astype("c16" if array.dtype.kind == "c" else "f8")


def _gaps(ours: NDArray[Any], theirs: NDArray[Any]) -> NDArray[Any]:
    """Zero where the source gives a NaN, since the input was then outside its domain."""
    gaps = np.nan_to_num(np.abs(_wide(ours) - _wide(theirs)), nan=np.inf, posinf=np.inf)
    if not is_float(theirs):
        # Two large integers may be the same float.
        return np.where(ours == theirs, 0, np.maximum(gaps, 1))
    return np.where((_wide(ours) == _wide(theirs)) | np.isnan(_wide(theirs)), 0, gaps)


def _beyond(ours: NDArray[Any], theirs: NDArray[Any], precision: _Precision) -> NDArray[np.bool_]:
    """Where it is too far off."""
    gaps, sizes = _gaps(ours, theirs), np.abs(_wide(theirs))
    finite, tolerance = np.isfinite(sizes), precision.tolerance
    if not is_float(theirs):
        # Narrow floats have many near ties.
        is_close = precision != _F32 and (gaps > 0).sum() <= gaps.size // 10
        return (gaps > 0) & (not is_close)
    usual = sizes[finite & (sizes > 0)]
    typical = max(np.quantile(usual, 0.5, method="lower") if usual.size else 0, 1e-3)
    # Among many narrow values a few are far off by chance, so the whole counts too.
    whole = np.linalg.norm(gaps[finite]) <= tolerance * np.linalg.norm(sizes[finite])
    is_far = np.isinf(gaps) | (gaps > tolerance * (sizes + typical))
    # The artifact may compute them in f32, and so not overflow where the source does.
    return is_far if precision == _F32 else is_far & finite & (not whole)
