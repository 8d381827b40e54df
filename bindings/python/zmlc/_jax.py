"""Exporting a JAX function as StableHLO, once for each combination of sizes."""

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

from ._errors import ArgumentError
from ._export import Arrays, DynamicShapes, Examples, Export, Sizes, explained, require

_MOST_BUCKETS = 4096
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

    def call(arrays: Arrays) -> list[NDArray[Any]]:
        values = [*weights.values(), *(_like(arrays[name], it) for name, it in leaves.items())]
        # A donation would consume the user's own arrays.
        own = [jax.numpy.array(it) if at in donated else it for at, it in enumerate(values)]
        with jax.default_matmul_precision("highest"):
            return list(map(_array, jax.tree.leaves(flat(*own))))

    # The files have no names for their axes, so one axis stands for all of a dimension's.
    places = {dim: f"{name}:{at}" for name in reversed(leaves) for at, dim in axes[name].items()}
    batch, pad = ([places[it] for it in each] for each in (sizes.batch, sizes.pad))
    arrays = {name: _array(it) for name, it in leaves.items()}
    yield Export(list(map(str, files)), flags, Sizes({}, batch, pad), arrays, axes, call, dtypes)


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
