"""Exporting a PyTorch module through ONNX."""

from __future__ import annotations

import contextlib
import copy
import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ._arrays import dtype_named
from ._errors import CompileError
from ._export import Arrays, Axes, DynamicShapes, Examples, Export, Sizes, explained, require

# These refuse a negative index, which ONNX counts from the end.
_NONNEGATIVE = re.compile(
    r"target=torch\.ops\.aten\."
    r"(embedding|embedding_bag|index_select|gather|scatter|scatter_add|scatter_reduce)\."
)


@contextlib.contextmanager
def export(
    module: Any,  # noqa: ANN401
    output_names: Sequence[str] | None,
    given: object,
    dynamic: DynamicShapes | None,
    sizes: Sizes,
    folder: Path,
) -> Iterator[Export]:
    """The module is as it was once the context ends."""
    import torch
    from torch.utils import _pytree as trees

    examples = Examples.bind(module.forward, 0, given, dynamic, sizes)
    require("torch", "a PyTorch module", ["onnx", "onnxscript"])
    leaves, structure = trees.tree_flatten(list(examples.inputs.values()))
    path = str(folder / f"{type(module).__name__}.onnx")

    def arguments(leaves: list[Any]) -> tuple[tuple[object, ...], dict[str, object]]:
        # The exporter takes one tensor that is given twice for one input, and `forward` may write.
        own = [_plain_copy(it) if isinstance(it, torch.Tensor) else it for it in leaves]
        values = trees.tree_unflatten(own, structure)
        if examples.by_name:
            return (), dict(zip(examples.inputs, values, strict=True))
        return tuple(values), {}

    def run(leaves: list[Any]) -> list[tuple[Sequence[object], Any]]:
        placed, named = arguments(leaves)
        results = trees.tree_flatten_with_path(module(*placed, **named))[0]
        return [it for it in results if isinstance(it[1], torch.Tensor | int | float)]

    shapes = {
        name: dict(examples.axes[name]) or trees.tree_map(lambda _: None, example)
        for name, example in examples.inputs.items()
    }
    varying = shapes if examples.by_name else list(shapes.values())
    with explained("PyTorch"), _for_inference(module):
        results = run(leaves)
        _refuse_state(module, lambda: run(leaves))
        placed, named = arguments(leaves)
        names = output_names or [_output_name(path) for path, _ in results]
        program = torch.onnx.export(
            module,
            placed,
            kwargs=named,
            output_names=names,
            dynamic_shapes=varying if any(examples.axes.values()) else None,
            dynamo=True,
            verbose=False,
        )

    graph = program.model.graph
    places = [at for at, it in enumerate(leaves) if isinstance(it, torch.Tensor)]
    owners = [name for name, it in examples.inputs.items() for _ in trees.tree_leaves(it)]
    if len(places) != len(graph.inputs):
        raise CompileError("PyTorch's export has other inputs than the tensors of `example_inputs`")
    place_of = {it.name: at for it, at in zip(graph.inputs, places, strict=True)}
    axes = {name: examples.axes[owners[at]] for name, at in place_of.items()}
    _mend(program.model, axes, names, len(results))
    program.save(path, external_data=True)
    dtypes = {
        it.dtype.numpy().name for node in graph.all_nodes() for it in node.outputs if it.dtype
    }
    # An accelerator rounds the factors of its products to as many bits.
    tensors = [*module.parameters(), *(leaves[at] for at in places)]
    dtypes |= {"float16" for it in tensors if not it.is_cpu}
    ranges = program.exported_program.range_constraints.values()
    ends = [end for it in ranges for end in (it.lower - 1, it.upper + 1)]
    turning_points = {int(it) for it in ends if 0 < it < 1 << 62}
    del program, graph, results, placed, named

    def call(arrays: Arrays) -> list[NDArray[Any]]:
        changed = {place_of[name]: array for name, array in arrays.items()}
        inputs = [_tensor(changed[at], it) if at in changed else it for at, it in enumerate(leaves)]
        return [_array(it) for _, it in run(inputs)]

    arrays = {name: _array(leaves[at]) for name, at in place_of.items()}
    with _for_inference(module):
        yield Export([path], [], sizes, arrays, axes, call, dtypes, turning_points)


def _mend(model: Any, axes: dict[str, Axes], names: Sequence[str], results: int) -> None:  # noqa: ANN401
    """Makes the ONNX model say what the module does."""
    import onnx_ir
    from onnx_ir.passes.common import NameFixPass

    graph = model.graph
    # The exporter names no axis if an example is not a tensor.
    for value in graph.inputs:
        sizes = enumerate(value.shape)
        value.shape = onnx_ir.Shape(
            [it if isinstance(it, int) else axes[value.name].get(at, it) for at, it in sizes]
        )
    # Each tensor that `forward` writes to comes before its results, and takes one of their names.
    if len(graph.outputs) > results:
        while len(graph.outputs) > results:
            graph.outputs.pop(0)
        for value, name in zip(graph.outputs, names, strict=False):
            value.name = name
        NameFixPass()(model)
    # Where PyTorch and ONNX Runtime disagree, these marks have the importer follow PyTorch.
    for node in graph.all_nodes():
        if node.op_type in ("Clip", "Resize"):
            node.attributes.add(onnx_ir.AttrString("_source", "pytorch"))
        is_indexing = node.op_type in ("Gather", "GatherElements", "ScatterElements")
        origin = node.metadata_props.get("pkg.torch.onnx.fx_node", "")
        if is_indexing and _NONNEGATIVE.search(origin):
            node.attributes.add(onnx_ir.AttrInt64("_nonnegative", 1))


def _plain_copy(tensor: Any) -> Any:  # noqa: ANN401
    """It has carried out any negation or conjugation that PyTorch had only noted."""
    return tensor.detach().resolve_conj().resolve_neg().clone()


def _array(value: Any) -> NDArray[Any]:  # noqa: ANN401
    """ONNX has a complex number as a pair, along one more axis."""
    import torch

    tensor = _plain_copy(torch.as_tensor(value)).cpu().contiguous()
    tensor = torch.view_as_real(tensor) if tensor.is_complex() else tensor
    dtype = dtype_named(str(tensor.dtype).removeprefix("torch."))
    return tensor.reshape(-1).view(torch.uint8).numpy().view(dtype).reshape(tensor.shape)


def _tensor(array: NDArray[Any], like: Any) -> Any:  # noqa: ANN401
    import torch

    tensor = torch.empty(array.shape[: like.ndim], dtype=like.dtype)
    tensor.reshape(-1).view(torch.uint8).numpy()[:] = array.ravel().view(np.uint8)
    return tensor.to(like.device)


@contextlib.contextmanager
def _for_inference(module: Any) -> Iterator[None]:  # noqa: ANN401
    """Meanwhile it is in evaluation mode, and has copies of its tensors and containers to change.

    A copy of the module itself would not do, since its hooks and closures refer to the original.
    """
    import torch
    from torch.utils import _pytree as trees

    copies: dict[int, Any] = {}

    def holds_state(value: object) -> bool:
        leaves = trees.tree_leaves(list(getattr(value, "__dict__", {}).values()))
        has_tensors = not callable(value) and any(isinstance(it, torch.Tensor) for it in leaves)
        return isinstance(value, torch.nn.Module) or has_tensors

    def restore(attributes: dict[str, object], old: dict[str, object]) -> None:
        attributes.clear()
        attributes.update(old)

    def copied(value: Any) -> Any:  # noqa: ANN401
        if id(value) in copies:
            return copies[id(value)]
        copies[id(value)] = new = value
        if isinstance(value, torch.nn.Parameter):
            new = torch.nn.Parameter(_plain_copy(value), value.requires_grad)
        elif isinstance(value, torch.Tensor):
            new = _plain_copy(value)
        elif isinstance(value, np.ndarray | set):
            new = value.copy()
        elif type(value) is tuple:
            new = tuple(map(copied, value))
        elif isinstance(value, dict | list):
            copies[id(value)] = new = copy.copy(value)
            for key, item in value.items() if isinstance(value, dict) else enumerate(value):
                if copied(item) is not item:
                    new[key] = copied(item)
        elif holds_state(value):
            undo.callback(restore, vars(value), old := dict(vars(value)))
            vars(value).update({name: copied(it) for name, it in old.items()})
        copies[id(value)] = new
        return new

    with contextlib.ExitStack() as undo, torch.no_grad():
        # That path, which no export takes, gives zeros where a mask hides a position.
        attention = torch.backends.mha
        undo.callback(attention.set_fastpath_enabled, attention.get_fastpath_enabled())
        attention.set_fastpath_enabled(False)
        copied(module)
        module.eval()
        yield


def _refuse_state(module: Any, call_again: Callable[[], object]) -> None:  # noqa: ANN401
    """A table that the first call filled in is no state. What each call changes is."""
    import torch

    def tensors() -> dict[str, Any]:
        return {
            f"{prefix}.{name}".lstrip("."): it
            for prefix, part in module.named_modules()
            for name, it in (vars(part) | part._buffers).items()
            if isinstance(it, torch.Tensor) and it.layout == torch.strided
        }

    before = {name: it.clone() for name, it in tensors().items()}
    call_again()
    for name, new in tensors().items():
        old = before.get(name)
        if old is None or old.shape != new.shape or ((old != new) & (old == old)).any():
            raise CompileError(
                f"the module changes `{name}` at each call, and an artifact keeps no state\n"
                "  help: take the state as an input of `forward`, and return its new value"
            )


def _output_name(path: Sequence[object]) -> str:
    """A dict's keys and a class's fields are names, and places at the top are `resultN`."""
    keys = [
        getattr(it, name) for it in path for name in ("idx", "key", "name") if hasattr(it, name)
    ]
    keys = keys or [0]
    return ("result" if isinstance(keys[0], int) else "") + ".".join(map(str, keys))
