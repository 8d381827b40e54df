"""What the exports of PyTorch modules and of JAX functions share."""

from __future__ import annotations

import contextlib
import dataclasses
import importlib.util
import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from numpy.typing import NDArray

from ._errors import ArgumentError, CompileError

Axes = Mapping[int, str]
DynamicShapes = Sequence[Axes | None] | Mapping[str, Axes | None]
Arrays = dict[str, NDArray[Any]]


@dataclasses.dataclass
class Sizes:
    """The command's `--dim`, `--batch` and `--pad`."""

    dims: dict[str, list[int]]
    batch: list[str]
    pad: list[str]
    # Those that take every size in a range. `dims` has just their ends.
    ranges: set[str] = dataclasses.field(default_factory=set)


@dataclasses.dataclass
class Examples:
    """The inputs by name, in the order of the parameters, and the axes of each that vary."""

    inputs: dict[str, Any]
    by_name: bool
    axes: dict[str, Axes]

    @staticmethod
    def bind(
        function: Callable[..., Any],
        skipped: int,
        given: object,
        dynamic: DynamicShapes | None,
        sizes: Sizes,
    ) -> Examples:
        """They are for the parameters of `function` after the first `skipped`."""
        if given is None:
            raise ArgumentError("a PyTorch module or a JAX function needs `example_inputs`")
        parameters = inspect.signature(function).parameters
        if isinstance(given, Mapping):
            inputs = dict(given)
        else:
            placed = given if isinstance(given, tuple | list) else (given,)
            names = [it.name for it in parameters.values() if it.kind <= it.POSITIONAL_OR_KEYWORD]
            inputs = {
                names[at] if at < len(names) else f"arg{at}": it
                for at, it in enumerate(placed, skipped)
            }
        axes, by_name = _axes(inputs, dynamic, sizes), isinstance(given, Mapping)
        first = {name: inputs[name] for name in parameters if by_name and name in inputs}
        return Examples(first | inputs, by_name, axes)


@dataclasses.dataclass
class Export:
    """Files for the command, and what the artifact is then compared with."""

    files: list[str]
    flags: list[str]
    # The flags' dimensions, as the files name them.
    sizes: Sizes
    # These two go by the names of the artifact's inputs.
    examples: Arrays
    axes: dict[str, Axes]
    # Runs the source, and gives its results in the order of the artifact's.
    call: Callable[[Arrays], list[NDArray[Any]]]
    # Those of the floats that it computes with, as NumPy names them.
    dtypes: set[str]
    # Sizes at which the source is known to take another branch.
    turning_points: set[int] = dataclasses.field(default_factory=set)


def require(extra: str, what: str, packages: list[str]) -> None:
    if missing := [it for it in packages if importlib.util.find_spec(it) is None]:
        raise CompileError(
            f"compiling {what} needs {' and '.join(missing)}\n"
            f"  help: pip install {' '.join(missing)}, or zmlc with its extra `{extra}`"
        )


def _axes(inputs: dict[str, Any], dynamic: DynamicShapes | None, sizes: Sizes) -> dict[str, Axes]:
    """Those that vary, for each input. A declared dimension without sizes gets its example's."""
    if dynamic is None:
        first = dict(enumerate(sizes.batch[:1] or [it for it in sizes.dims if it == "batch"]))
        dynamic = [first if getattr(it, "ndim", 0) else None for it in inputs.values()]
    if not isinstance(dynamic, Mapping):
        if len(dynamic) != len(inputs):
            raise ArgumentError(f"`dynamic_shapes` needs an item for each of {list(inputs)}")
        dynamic = dict(zip(inputs, dynamic, strict=True))
    found = set()
    for name, axes in dynamic.items():
        shape = getattr(inputs.get(name), "shape", ())
        for axis, dimension in (axes or {}).items():
            if not (isinstance(dimension, str) and 0 <= axis < len(shape)):
                raise ArgumentError(f"axis {axis} of input {name!r} cannot be named {dimension!r}")
            if dimension not in {*sizes.dims, *sizes.batch, *sizes.pad}:
                raise ArgumentError(
                    f"`dynamic_shapes` lets {dimension!r} vary, but `dims` gives it no sizes\n"
                    f"  help: give a range: dims={{{dimension!r}: range(1, {2 * shape[axis] + 1})}}"
                )
            sizes.dims.setdefault(dimension, [shape[axis]])
            found.add(dimension)
    if unknown := {*sizes.dims, *sizes.batch, *sizes.pad} - found:
        raise ArgumentError(
            f"no axis is named {min(unknown)!r}\n  help: add it to `dynamic_shapes`"
        )
    return {name: dynamic.get(name) or {} for name in inputs}


@contextlib.contextmanager
def explained(framework: str) -> Iterator[None]:
    try:
        yield
    except CompileError:
        raise
    except Exception as cause:
        raise CompileError(f"{framework} could not export it: {cause}") from cause
