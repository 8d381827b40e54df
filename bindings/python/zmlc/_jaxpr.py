"""Translating a JAX program with symbolic shapes into ONNX, whose importer takes ranges.

What has no translation raises `NotImplementedError`, which names it.
"""

from __future__ import annotations

import itertools
import string
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import helper

from . import _jax_indexing as indexing
from ._jax_indexing import Equation
from ._onnx_writer import LAST, Writer, element, untyped

Rule = Callable[..., str | list[str]]

_SAME = """abs neg sign floor ceil exp log sqrt tanh erf sin cos tan asin acos atan
    sinh cosh asinh acosh atanh add sub div max min pow"""
_RENAMED = {
    "logistic": "Sigmoid",
    "eq": "Equal",
    "lt": "Less",
    "le": "LessOrEqual",
    "gt": "Greater",
    "ge": "GreaterOrEqual",
    "stop_gradient": "Identity",
    "copy": "Identity",
    "name": "Identity",
    "add_any": "Add",
    "lt_to": "Less",
    "le_to": "LessOrEqual",
}
_CALLS = "jit pjit closed_call core_call custom_jvp_call custom_vjp_call remat2 checkpoint".split()


def write(
    program: Any,  # noqa: ANN401
    weights: dict[str, NDArray[Any]],
    inputs: dict[str, list[int | str]],
    symbols: dict[str, str],
    outputs: list[str],
    path: Path,
) -> None:
    """The program takes the weights and then the inputs. `symbols` has JAX's for each dimension."""
    w = Writer(
        {
            symbols[it]: (name, axis)
            for name, sizes in inputs.items()
            for axis, it in enumerate(sizes)
            if isinstance(it, str)
        }
    )
    stored = [w.constant(array, name=name) for name, array in weights.items()]
    for value, name in zip(_run(w, program, [*stored, *inputs]), outputs, strict=True):
        w.nodes.append(helper.make_node("Identity", [value], [name]))
    typed = zip(inputs.items(), program.in_avals[len(stored) :], strict=True)
    described = [
        helper.make_tensor_value_info(name, element(it.dtype), sizes) for (name, sizes), it in typed
    ]
    graph = helper.make_graph(w.nodes, "function", described, untyped(outputs), w.stored)
    onnx.save(
        helper.make_model(graph, opset_imports=[helper.make_opsetid("", 23)]),
        path,
        save_as_external_data=True,
    )


def _run(w: Writer, program: Any, arguments: list[str]) -> list[str]:  # noqa: ANN401
    jaxpr, given = getattr(program, "jaxpr", program), getattr(program, "consts", ())
    values = dict(zip(jaxpr.invars, arguments, strict=True))
    values |= {
        var: w.constant(it, var.aval.dtype) for var, it in zip(jaxpr.constvars, given, strict=True)
    }

    def read(var: Any) -> str:  # noqa: ANN401
        return w.constant(var.val, var.aval.dtype) if hasattr(var, "val") else values[var]

    for e in jaxpr.eqns:
        w.origin = name = e.primitive.name
        if name not in RULES:
            raise NotImplementedError(f"`{name}`")
        for var in e.outvars:
            element(var.aval.dtype)
        made = RULES[name](w, e, *map(read, e.invars))
        values.update(zip(e.outvars, [made] if isinstance(made, str) else made, strict=True))
    return list(map(read, jaxpr.outvars))


def _type(e: Equation) -> Any:  # noqa: ANN401
    return e.outvars[0].aval


def _number(w: Writer, e: Equation, value: float) -> str:
    return w.constant(value, _type(e).dtype)


def _plain(operator: str) -> Rule:
    return lambda w, _, *x: w(operator, *x)


def _logical(operator: str) -> Rule:
    return lambda w, e, *x: w(operator if _type(e).dtype == bool else f"Bitwise{operator}", *x)


def _reduction(operator: str) -> Rule:
    return lambda w, e, x: w(
        operator, x, w.sizes(e.params["axes"]), keepdims=0, noop_with_empty_axes=1
    )


def _position(operator: str) -> Rule:
    return lambda w, e, x: w.cast(
        w(operator, x, axis=e.params["axes"][0], keepdims=0), _type(e).dtype
    )


def _running(operator: str) -> Rule:
    return lambda w, e, x: w(
        operator, x, w.size(e.params["axis"]), reverse=int(e.params["reverse"])
    )


def _round(w: Writer, e: Equation, x: str) -> str:
    if e.params["rounding_method"].name == "TO_NEAREST_EVEN":
        return w("Round", x)
    low = w("Floor", size := w("Abs", x))
    is_past = w("GreaterOrEqual", w("Sub", size, low), _number(w, e, 0.5))
    return w("Mul", w("Sign", x), w("Where", is_past, w("Ceil", size), low))


def _log1p(w: Writer, e: Equation, x: str) -> str:
    """Near 0, through the inverse of tanh, which loses no digits there."""
    near = w("Atanh", w("Div", x, w("Add", x, two := _number(w, e, 2))))
    far = w("Log", w("Add", x, _number(w, e, 1)))
    return w("Where", w("Less", w("Abs", x), _number(w, e, 0.5)), w("Mul", near, two), far)


def _expm1(w: Writer, e: Equation, x: str) -> str:
    power, one = w("Exp", x), _number(w, e, 1)
    near = w("Mul", w("Tanh", w("Mul", x, _number(w, e, 0.5))), w("Add", power, one))
    return w("Where", w("Less", w("Abs", x), one), near, w("Sub", power, one))


def _select(w: Writer, e: Equation, which: str, first: str, *others: str) -> str:
    for at, case in enumerate(others, 1):
        is_own = (
            w("GreaterOrEqual", which, w.constant(at, e.invars[0].aval.dtype))
            if e.invars[0].aval.dtype != bool
            else which
        )
        first = w("Where", is_own, case, first)
    return first


def _broadcast(w: Writer, e: Equation, x: str) -> str:
    own = dict(zip(e.params["broadcast_dimensions"], e.invars[0].aval.shape, strict=True))
    return w(
        "Expand",
        w.reshape(x, [own.get(it, 1) for it in range(_type(e).ndim)]),
        w.sizes(_type(e).shape),
    )


def _reshape(w: Writer, e: Equation, x: str) -> str:
    order = e.params.get("dimensions") if e.primitive.name == "reshape" else None
    return w.reshape(w.transpose(x, order or []), _type(e).shape)


def _slice(w: Writer, e: Equation, x: str) -> str:
    return w.slice(
        x,
        e.params["start_indices"],
        e.params["limit_indices"],
        e.params["strides"] or [1] * _type(e).ndim,
    )


def _reverse(w: Writer, e: Equation, x: str) -> str:
    axes = e.params["dimensions"]
    return w(
        "Slice", x, *map(w.sizes, ([-1] * len(axes), [-LAST] * len(axes), axes, [-1] * len(axes)))
    )


def _iota(w: Writer, e: Equation) -> str:
    shape, axis = _type(e).shape, e.params["dimension"]
    return w(
        "Expand", w.cast(w.iota(shape[axis], axis, len(shape)), _type(e).dtype), w.sizes(shape)
    )


def _stack(w: Writer, e: Equation, *parts: str) -> str:
    axis = e.params["axis"]
    return w("Concat", *(w("Unsqueeze", it, w.sizes([axis])) for it in parts), axis=axis)


def _dot(w: Writer, e: Equation, a: str, b: str) -> str:
    (summed, batch), letters = e.params["dimension_numbers"], iter(string.ascii_lowercase)
    left, right = (list(itertools.islice(letters, it.aval.ndim)) for it in e.invars)
    for ours, theirs in (*zip(*summed, strict=True), *zip(*batch, strict=True)):
        right[theirs] = left[ours]
    result = [left[it] for it in batch[0]] + [
        it for it in left + right if (it in left) != (it in right)
    ]
    equation = "{},{}->{}".format(*map("".join, (left, right, result)))
    return w("Einsum", *(w.cast(it, _type(e).dtype) for it in (a, b)), equation=equation)


def _sort(w: Writer, e: Equation, *arrays: str) -> list[str]:
    """Stable sorts, from the last key to the first."""
    axis, ordered = e.params["dimension"], list(arrays)
    for key in reversed(range(e.params["num_keys"])):
        order = w.several(
            "TopK", [ordered[key], w.sizes([_type(e).shape[axis]])], 2, axis=axis, largest=0
        )[1]
        ordered = [w("GatherElements", it, order, axis=axis) for it in ordered]
    return ordered


def _top_k(w: Writer, e: Equation, x: str) -> list[str]:
    values, places = w.several(
        "TopK", [x, w.sizes([e.params["k"]])], 2, axis=e.params.get("axis", -1)
    )
    return [values, w.cast(places, e.outvars[1].aval.dtype)]


def _call(w: Writer, e: Equation, *arguments: str) -> list[str]:
    return _run(w, e.params.get("jaxpr") or e.params["call_jaxpr"], list(arguments))


def _cond(w: Writer, e: Equation, index: str, *arguments: str) -> list[str]:
    def chain(at: int) -> list[str]:
        if at + 1 == len(e.params["branches"]):
            return _run(w, e.params["branches"][at], list(arguments))
        is_own = w("LessOrEqual", w.cast(index, np.int64), w.size(at))
        own = w.block(0, lambda _: _run(w, e.params["branches"][at], list(arguments)))
        return w.several(
            "If",
            [is_own],
            len(e.outvars),
            then_branch=own,
            else_branch=w.block(0, lambda _: chain(at + 1)),
        )

    return chain(0)


def _while(w: Writer, e: Equation, *arguments: str) -> list[str]:
    p, first = e.params, list(arguments[-len(e.outvars) :])
    of_test, of_body = (
        list(arguments[: p["cond_nconsts"]]),
        list(arguments[p["cond_nconsts"] : -len(first)]),
    )

    def turn(given: list[str]) -> list[str]:
        state = _run(w, p["body_jaxpr"], of_body + given[2:])
        return _run(w, p["cond_jaxpr"], of_test + state) + state

    holds = _run(w, p["cond_jaxpr"], of_test + first)
    return w.several("Loop", ["", *holds, *first], len(first), body=w.block(2 + len(first), turn))


def _scan(w: Writer, e: Equation, *arguments: str) -> list[str]:
    p, way = e.params, int(e.params["reverse"])
    shared, own = list(arguments[: p["num_consts"]]), list(arguments[p["num_consts"] :])
    # It needs something to go along, which JAX does not.
    own.append(w.iota(p["length"], 0, 1))
    items, stacks = len(own) - p["num_carry"], len(e.outvars) - p["num_carry"]
    body = w.block(len(own), lambda given: _run(w, p["jaxpr"], shared + given[:-1]))
    ways = {
        "scan_input_directions": [way] * items,
        "scan_output_directions": [way] * stacks or None,
    }
    return w.several("Scan", own, len(e.outvars), body=body, num_scan_inputs=items, **ways)


RULES: dict[str, Rule] = {
    **{it: _plain(it.title()) for it in _SAME.split()},
    **{name: _plain(it) for name, it in _RENAMED.items()},
    **{it: _logical(it.title()) for it in ("not", "and", "or", "xor")},
    **{f"reduce_{it}": _reduction(f"Reduce{it.title()}") for it in ("sum", "max", "min", "prod")},
    **dict.fromkeys(_CALLS, _call),
    **dict.fromkeys(("reshape", "squeeze"), _reshape),
    **{f"reduce_window_{it}": indexing.reduce_window for it in ("sum", "max", "min")},
    **{f"scatter{it}": indexing.scatter for it in ("", "-add", "-mul", "-max", "-min")},
    **{
        it.__name__: it
        for it in (
            indexing.gather,
            indexing.dynamic_slice,
            indexing.dynamic_update_slice,
            indexing.conv_general_dilated,
        )
    },
    "reduce_and": _reduction("ReduceMin"),
    "reduce_or": _reduction("ReduceMax"),
    "argmax": _position("ArgMax"),
    "argmin": _position("ArgMin"),
    "cumsum": _running("CumSum"),
    "cumprod": _running("CumProd"),
    "mul": lambda w, e, *x: w("Mul", *(w.cast(it, _type(e).dtype) for it in x)),
    "ne": lambda w, _, a, b: w("Not", w("Equal", a, b)),
    "rem": lambda w, _, a, b: w("Mod", a, b, fmod=1),
    "square": lambda w, _, x: w("Mul", x, x),
    "rsqrt": lambda w, _, x: w("Reciprocal", w("Sqrt", x)),
    "erfc": lambda w, e, x: w("Sub", _number(w, e, 1), w("Erf", x)),
    "exp2": lambda w, e, x: w("Pow", _number(w, e, 2), x),
    "integer_pow": lambda w, e, x: w("Pow", x, _number(w, e, e.params["y"])),
    "is_finite": lambda w, _, x: w("Not", w("Or", w("IsNaN", x), w("IsInf", x))),
    "clamp": lambda w, _, low, x, high: w("Min", w("Max", x, low), high),
    "convert_element_type": lambda w, e, x: w.cast(x, _type(e).dtype),
    "dim_as_value": lambda w, e: w.cast(w.size(e.params["dim"]), _type(e).dtype),
    "transpose": lambda w, e, x: w.transpose(x, e.params["permutation"]),
    "concatenate": lambda w, e, *x: w("Concat", *x, axis=e.params["dimension"]),
    "split": lambda w, e, x: w.several(
        "Split", [x, w.sizes(e.params["sizes"])], len(e.outvars), axis=e.params["axis"]
    ),
    "unstack": lambda w, e, x: [
        w("Gather", x, w.size(it), axis=e.params["axis"]) for it in range(len(e.outvars))
    ],
    "tile": lambda w, e, x: w("Tile", x, w.sizes(e.params["reps"])),
    "pad": lambda w, e, x, fill: indexing.padded(
        w, x, e.invars[0].aval.shape, fill, e.params["padding_config"]
    ),
    "round": _round,
    "log1p": _log1p,
    "expm1": _expm1,
    "select_n": _select,
    "broadcast_in_dim": _broadcast,
    "slice": _slice,
    "rev": _reverse,
    "iota": _iota,
    "stack": _stack,
    "dot_general": _dot,
    "sort": _sort,
    "top_k": _top_k,
    "cond": _cond,
    "while": _while,
    "scan": _scan,
}
