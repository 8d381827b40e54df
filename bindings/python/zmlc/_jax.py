"""Exporting a JAX function."""

from __future__ import annotations

import contextlib
import inspect
import itertools
import json
import math
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ._errors import ArgumentError, CompileError
from ._export import Arrays, Axes, DynamicShapes, Examples, Export, Sizes, explained, require

# Files, the flags and the dimensions that go with them, and the floats that they compute with.
_Written = tuple[list[Path], list[str], Sizes, set[str]]

_MOST_BUCKETS = 4096
_MOST_FOR_A_RANGE = 64
_FLOATS = {"f16": "float16", "bf16": "bfloat16", "f8E": "float8"}


@contextlib.contextmanager
def export(
    function: Callable[..., Any],
    params: object,
    given: object,
    dynamic: DynamicShapes | None,
    sizes: Sizes,
    folder: Path,
) -> Iterator[Export]:
    leading = () if params is None else (params,)
    examples = Examples.bind(function, len(leading), given, dynamic, sizes)
    require("jax", "a function", ["jax", *["safetensors"] * len(leading)])
    import jax

    if math.prod(map(len, sizes.dims.values())) not in range(1, _MOST_BUCKETS + 1):
        raise ArgumentError(f"`dims` must have from 1 to {_MOST_BUCKETS} combinations")

    with explained("JAX"):
        apply, inputs, donated = _in_order(function, leading, examples)
        structure = jax.tree.structure((*leading, *inputs.values()))
        weights = _leaves({"params": params})
        leaves = {name: it for each in inputs.items() for name, it in _leaves(dict([each])).items()}
        axes = {name: examples.axes.get(name, {}) for name in leaves}

        def flat(*leaves: object) -> object:
            return apply(*jax.tree.unflatten(structure, leaves))

        # `jax.jit` drops the arguments that its function does not use.
        keep, given_up = (
            not hasattr(function, "lower"),
            [it for it in donated if it >= len(weights)],
        )
        jitted = jax.jit(flat, donate_argnums=given_up, keep_unused=keep)
        written = (
            _for_ranges(jitted, weights, leaves, axes, sizes, folder) if sizes.ranges else None
        )
        files, flags, passed, dtypes = written or _for_lists(
            jitted, weights, leaves, axes, sizes, folder
        )

    def call(arrays: Arrays) -> list[NDArray[Any]]:
        values = [*weights.values(), *(_like(arrays[name], it) for name, it in leaves.items())]
        # A donation would consume the user's own arrays.
        own = [jax.numpy.array(it) if at in donated else it for at, it in enumerate(values)]
        with jax.default_matmul_precision("highest"):
            return list(map(_array, jax.tree.leaves(flat(*own))))

    arrays = {name: _array(it) for name, it in leaves.items()}
    yield Export(list(map(str, files)), flags, passed, arrays, axes, call, dtypes)


def _for_ranges(
    jitted: Any,  # noqa: ANN401
    weights: dict[str, Any],
    leaves: dict[str, Any],
    axes: dict[str, Axes],
    sizes: Sizes,
    folder: Path,
) -> _Written | None:
    """One ONNX file. If the function cannot have one, short ranges become lists instead."""
    require("jax", "a function for a range", ["onnx"])
    import jax

    from . import _jaxpr

    symbols = {name: f"d{at}" for at, name in enumerate(sizes.dims)}
    ends = [
        (it, max(min(sizes.dims[name]), 1), max(sizes.dims[name])) for name, it in symbols.items()
    ]
    scope = jax.export.SymbolicScope(
        [rule for it, low, high in ends for rule in (f"{it} >= {low}", f"{it} <= {high}")]
    )
    shapes = {
        name: [axes[name].get(*it) for it in enumerate(np.shape(_array(leaf)))]
        for name, leaf in leaves.items()
    }
    types = dict(leaves)
    for name in filter(axes.get, leaves):
        spelled = ",".join(symbols[it] if isinstance(it, str) else str(it) for it in shapes[name])
        types[name] = jax.ShapeDtypeStruct(
            jax.export.symbolic_shape(spelled, scope=scope), leaves[name].dtype
        )
    try:
        traced = jitted.trace(*weights.values(), *types.values())
        names = [f"result{at}" for at in range(len(traced.jaxpr.out_avals))]
        stored = {name: _array(it) for name, it in weights.items()}
        _jaxpr.write(traced.jaxpr, stored, shapes, symbols, names, folder / "function.onnx")
    except (NotImplementedError, TypeError, ValueError) as cause:
        listed = {
            name: range(it[0], it[1] + 1) if name in sizes.ranges else it
            for name, it in sizes.dims.items()
        }
        if math.prod(map(len, listed.values())) > _MOST_FOR_A_RANGE:
            raise CompileError(
                f"the function cannot have ranges, because of {cause}\n"
                "  help: list its sizes in `dims` instead"
            ) from cause
        sizes.dims, sizes.ranges = {name: list(it) for name, it in listed.items()}, set()
        return None
    text = str(traced.jaxpr)
    return (
        [folder / "function.onnx"],
        [],
        sizes,
        {it for name, it in _FLOATS.items() if f":{name.lower()}" in text},
    )


def _for_lists(
    jitted: Any,  # noqa: ANN401
    weights: dict[str, Any],
    leaves: dict[str, Any],
    axes: dict[str, Axes],
    sizes: Sizes,
    folder: Path,
) -> _Written:
    """StableHLO, once for each combination of sizes."""
    import jax

    files, dtypes, kept = [], set(), set()
    for at, combination in enumerate(itertools.product(*sizes.dims.values())):
        size_of, types = dict(zip(sizes.dims, combination, strict=True)), dict(leaves)
        for name in filter(axes.get, leaves):
            shape = enumerate(leaves[name].shape)
            resized = [size_of.get(axes[name].get(axis, ""), it) for axis, it in shape]
            types[name] = jax.ShapeDtypeStruct(resized, leaves[name].dtype)
        exporter = jax.export.export(jitted, platforms=["cpu"])
        exported = exporter(*weights.values(), *types.values())
        files.append(folder / f"function{at}.mlir")
        files[-1].write_text(text := exported.mlir_module(), "utf-8")
        dtypes |= {it for name, it in _FLOATS.items() if f"x{name}" in text}
        kept.add(exported.module_kept_var_idx)
    if len(kept) > 1:
        raise ArgumentError(
            "the function uses other arguments at some sizes than at others\n"
            "  help: give it without `jax.jit`"
        )

    names = [*weights, *({"input": it} for it in leaves)]
    (folder / "names.json").write_text(json.dumps([names[at] for at in kept.pop()]), "utf-8")
    flags = [f"--arg-names={folder / 'names.json'}"]
    if weights:
        from safetensors.numpy import save_file

        save_file({name: _array(it) for name, it in weights.items()}, folder / "params.safetensors")
        flags.append(f"--weights={folder / 'params.safetensors'}")

    # The files have no names for their axes, so one axis stands for all of a dimension's.
    places = {dim: f"{name}:{at}" for name in reversed(leaves) for at, dim in axes[name].items()}
    batch, pad = ([places[it] for it in each] for each in (sizes.batch, sizes.pad))
    return files, flags, Sizes({}, batch, pad), dtypes


def _in_order(
    function: Any,  # noqa: ANN401
    leading: tuple[object, ...],
    examples: Examples,
) -> tuple[Callable[..., object], dict[str, Any], list[int]]:
    """JAX sorts the arguments that have names. This gives a function that takes all by place.

    With it come the inputs that `jax.jit` was not told are static, and the places of the leaves
    that it was told to donate.
    """
    import jax

    kinds = inspect.signature(function).parameters
    can_be_named = all(
        name in kinds and kinds[name].kind == kinds[name].POSITIONAL_OR_KEYWORD
        for name in examples.inputs
    )
    inputs, donated = examples.inputs, []
    is_jitted = hasattr(function, "trace")
    by_name = examples.by_name or is_jitted and can_be_named
    if is_jitted:
        placed, named = ((), inputs) if by_name else (inputs.values(), {})
        placed, named = function.trace(*leading, *placed, **named).args_info
        inputs = {name: it for name, it in inputs.items() if name in named or not by_name}
        traced = jax.tree.leaves([placed, [named[name] for name in inputs if by_name]])
        donated = [at for at, it in enumerate(traced) if it.donated]

    def apply(*values: object) -> object:
        if not by_name:
            return function(*values)
        named = dict(zip(inputs, values[len(leading) :], strict=True))
        return function(*values[: len(leading)], **(examples.inputs | named))

    return apply, inputs, donated


def _leaves(tree: object) -> dict[str, Any]:
    import jax

    pairs = jax.tree.leaves_with_path(tree)
    return {jax.tree_util.keystr(path, simple=True, separator="."): it for path, it in pairs}


def _is_key(value: object) -> bool:
    import jax

    return jax.dtypes.issubdtype(getattr(value, "dtype", type(value)), jax.dtypes.prng_key)


def _array(value: Any) -> NDArray[Any]:  # noqa: ANN401
    """As a program takes it. An example that is only a type is ones."""
    import jax

    if isinstance(value, jax.ShapeDtypeStruct):
        value = jax.numpy.ones(value.shape, value.dtype)
    plain = jax.random.key_data(value) if _is_key(value) else jax.numpy.asarray(value)
    return np.array(plain, order="C")


def _like(array: NDArray[Any], example: Any) -> object:  # noqa: ANN401
    import jax

    if _is_key(example):
        return jax.random.wrap_key_data(array, impl=jax.random.key_impl(example))
    # The type of one of Python's numbers yields to that of an array.
    is_weak = type(example) in (int, float, complex) or getattr(example, "weak_type", False)
    return jax.numpy.asarray(array.item() if is_weak and not array.ndim else array)
