"""Turning a PyTorch module or a JAX function into files that the command takes."""

from __future__ import annotations

import contextlib
import dataclasses
import importlib.util
import inspect
import itertools
import json
import math
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from ._errors import ArgumentError, CompileError

Axes = Mapping[int, str]
DynamicShapes = Sequence[Axes | None] | Mapping[str, Axes | None]

_MOST_BUCKETS = 4096


@dataclasses.dataclass
class Sizes:
    """The command's `--dim`, `--batch` and `--pad`, which an export may restate."""

    dims: dict[str, list[int]]
    batch: list[str]
    pad: list[str]


def export(
    source: Callable[..., Any],
    examples: object,
    dynamic: DynamicShapes | None,
    params: object,
    output_names: Sequence[str] | None,
    sizes: Sizes,
    folder: Path,
) -> tuple[list[str], list[str]]:
    """Gives the files, and further flags for them."""
    if examples is None:
        raise ArgumentError("a PyTorch module or a JAX function needs `example_inputs`")
    is_torch = "torch" in sys.modules and isinstance(source, sys.modules["torch"].nn.Module)
    if (params if is_torch else output_names) is not None:
        raise ArgumentError(
            "`params` is for a JAX function, and `output_names` for a PyTorch module"
        )
    named = dict(examples) if isinstance(examples, Mapping) else {}
    placed = () if named else tuple(examples) if isinstance(examples, tuple | list) else (examples,)
    leading = () if params is None else (params,)
    names = _names(source.forward if is_torch else source, len(leading) + len(placed))  # type: ignore[attr-defined]
    inputs = {**dict(zip(names[len(leading) :], placed, strict=True)), **named}
    axes = _axes(inputs, dynamic, sizes)
    if is_torch:
        _require("torch", "a PyTorch module", ["onnx", "onnxscript"])
        return _from_torch(source, placed, named, axes, output_names, folder), []
    _require("jax", "a function", ["jax", *["safetensors"] * len(leading)])
    return _from_jax(source, leading, inputs, bool(named), axes, sizes, folder)


def _require(extra: str, what: str, packages: list[str]) -> None:
    if missing := [it for it in packages if importlib.util.find_spec(it) is None]:
        raise CompileError(
            f"compiling {what} needs {' and '.join(missing)}\n"
            f"  help: pip install {' '.join(missing)}, or zmlc with its extra `{extra}`"
        )


def _names(function: Callable[..., Any], count: int) -> list[str]:
    """Those of its first parameters, or else `argN`."""
    parameters = inspect.signature(function).parameters.values()
    names = [it.name for it in parameters if it.kind <= it.POSITIONAL_OR_KEYWORD]
    return [names[at] if at < len(names) else f"arg{at}" for at in range(count)]


def _axes(inputs: dict[str, Any], dynamic: DynamicShapes | None, sizes: Sizes) -> dict[str, Axes]:
    """Those that vary, for each input. A dimension without sizes gets its example's."""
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
            sizes.dims.setdefault(dimension, [shape[axis]])
            found.add(dimension)
    if unknown := {*sizes.dims, *sizes.batch, *sizes.pad} - found:
        raise ArgumentError(
            f"no axis is named {min(unknown)!r}\n  help: add it to `dynamic_shapes`"
        )
    return {name: dynamic.get(name) or {} for name in inputs}


@contextlib.contextmanager
def _explained(framework: str) -> Iterator[None]:
    try:
        yield
    except Exception as cause:
        raise CompileError(f"{framework} could not export it: {cause}") from cause


def _from_torch(
    module: Any,  # noqa: ANN401
    placed: tuple[object, ...],
    named: dict[str, object],
    axes: dict[str, Axes],
    output_names: Sequence[str] | None,
    folder: Path,
) -> list[str]:
    import torch
    from torch.utils import _pytree as trees

    path = str(folder / f"{type(module).__name__}.onnx")
    shapes = {
        name: dict(each) or trees.tree_map(lambda _: None, example)
        for (name, each), example in zip(axes.items(), [*placed, *named.values()], strict=True)
    }
    # PyTorch takes a list to be in the order of the parameters, which those by name need not have.
    varying = shapes if named else list(shapes.values())
    with _explained("PyTorch"), contextlib.ExitStack() as undo, torch.no_grad():
        for part in module.modules():
            undo.callback(setattr, part, "training", part.training)
        module.eval()
        if output_names is None:
            leaves = trees.tree_flatten_with_path(module(*placed, **named))[0]
            paths = [path for path, leaf in leaves if isinstance(leaf, torch.Tensor)]
            output_names = [_output_name(path) for path in paths]
        torch.onnx.export(
            module,
            placed,
            path,
            kwargs=named,
            output_names=output_names,
            dynamic_shapes=varying if any(axes.values()) else None,
            dynamo=True,
            verbose=False,
        )
    return [path]


def _output_name(path: Sequence[object]) -> str:
    """A dict's keys and a class's fields are names, and places at the top are `resultN`."""
    keys = [
        getattr(it, name) for it in path for name in ("idx", "key", "name") if hasattr(it, name)
    ]
    keys = keys or [0]
    return ("result" if isinstance(keys[0], int) else "") + ".".join(map(str, keys))


def _from_jax(
    function: Callable[..., Any],
    leading: tuple[object, ...],
    inputs: dict[str, Any],
    by_name: bool,
    axes: dict[str, Axes],
    sizes: Sizes,
    folder: Path,
) -> tuple[list[str], list[str]]:
    import jax

    def leaves(tree: object) -> dict[str, Any]:
        pairs = jax.tree.leaves_with_path(tree)
        return {jax.tree_util.keystr(path, simple=True, separator="."): it for path, it in pairs}

    if math.prod(map(len, sizes.dims.values())) not in range(1, _MOST_BUCKETS + 1):
        raise ArgumentError(f"`dims` must have from 1 to {_MOST_BUCKETS} combinations")
    jitted = function if hasattr(function, "lower") else jax.jit(function, keep_unused=True)
    files: list[Path] = []
    for combination in itertools.product(*sizes.dims.values()):
        size_of, given = dict(zip(sizes.dims, combination, strict=True)), dict(inputs)
        for name in filter(axes.get, inputs):
            shape = [
                size_of.get(axes[name].get(at, ""), it) for at, it in enumerate(given[name].shape)
            ]
            given[name] = jax.ShapeDtypeStruct(shape, given[name].dtype)
        with _explained("JAX"):
            exporter = jax.export.export(jitted, platforms=["cpu"])
            exported = (
                exporter(*leading, **given) if by_name else exporter(*leading, *given.values())
            )
        files.append(folder / f"function{len(files)}.mlir")
        files[-1].write_text(exported.mlir_module(), "utf-8")

    weights = leaves({"params": leading[0]}) if leading else {}
    # JAX sorts the arguments that have names.
    order = sorted(inputs) if by_name else inputs
    names = [*weights, *({"input": it} for name in order for it in leaves({name: inputs[name]}))]
    kept = [names[at] for at in exported.module_kept_var_idx]
    (folder / "names.json").write_text(json.dumps(kept), "utf-8")
    flags = [f"--arg-names={folder / 'names.json'}"]
    if weights:
        import numpy as np
        from safetensors.numpy import save_file

        stored = {name: np.array(jax.numpy.asarray(it), order="C") for name, it in weights.items()}
        save_file(stored, folder / "params.safetensors")
        flags.append(f"--weights={folder / 'params.safetensors'}")

    # The files have no names for their axes, so one axis stands for all of a dimension's.
    places = {dim: f"{name}:{at}" for name in reversed(inputs) for at, dim in axes[name].items()}
    sizes.batch, sizes.pad = ([places[it] for it in each] for each in (sizes.batch, sizes.pad))
    sizes.dims = {}
    return list(map(str, files)), flags
