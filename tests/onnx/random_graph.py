"""A graph that grows a node at a time, and knows how far a right result may be from ONNX Runtime's.

Each node is run alone as it is added: once as it is, and a few times with the errors that another
runtime might make. Arithmetic that IEEE 754 defines gets none, so it must match to the last bit.
An f16 is held in f32, and the further runs round it.
"""

from dataclasses import dataclass

import numpy as np
import onnx
import onnxruntime
from builder import session
from onnx import helper, numpy_helper

RUNS = 5
# Of an operator that approximates or sums, as a share of each input and result.
ERROR = 1e-6
# A result may be this many times as far off as any of the runs.
MARGIN = 16


class Unsuitable(Exception):
    """The node has no one right result for these inputs, or ONNX Runtime does not take it."""


def require(condition: object) -> None:
    if not condition:
        raise Unsuitable


@dataclass(eq=False)
class Value:
    name: str
    dtype: np.dtype
    runs: list[np.ndarray]

    @property
    def array(self) -> np.ndarray:
        return self.runs[0]

    @property
    def shape(self) -> tuple[int, ...]:
        return self.array.shape

    @property
    def is_float(self) -> bool:
        return self.dtype.kind == "f"

    @property
    def is_exact(self) -> bool:
        return all(np.array_equal(it, self.array, equal_nan=self.is_float) for it in self.runs)

    def is_within(self, limit: float) -> bool:
        return bool((np.abs(self.array.astype(np.float64)) <= limit).all())

    def spread(self) -> np.ndarray:
        """How far the runs are from the first; NaN where they differ on what is finite."""
        first, *others = (it.astype(np.float64) for it in self.runs)
        same = [(it == first) | np.isnan(it) & np.isnan(first) for it in others]
        gaps = [np.where(eq, 0, np.abs(it - first)) for it, eq in zip(others, same, strict=True)]
        return np.max(gaps, axis=0)


def held(array: np.ndarray) -> np.ndarray:
    return array.astype(np.float32) if array.dtype == np.float16 else array


def rounded(array: np.ndarray) -> np.ndarray:
    """To an f16's precision, where it has the range."""
    narrow = array.astype(np.float16)
    fraction, exponent = np.frexp(array)
    coarse = np.ldexp(held(np.asarray(fraction, np.float16)), exponent)
    return np.where(np.isinf(narrow), coarse, held(narrow))


def further(run: np.ndarray, first: np.ndarray, error: np.ndarray) -> np.ndarray:
    """Where a run is off already, the error adds to that, since the two could cancel by chance."""
    error = np.where(run == first, error, np.copysign(error, run - first))
    return np.where(np.isfinite(run), run + error, run).astype(run.dtype)


def described(name: str, array: np.ndarray) -> onnx.ValueInfoProto:
    element = helper.np_dtype_to_tensor_dtype(array.dtype)
    return helper.make_tensor_value_info(name, element, array.shape)


class Graph:
    def __init__(self, seed: list[int]) -> None:
        self.random = np.random.default_rng(seed)
        self.version = int(self.random.choice([18, 19, 21, 22, 23]))
        self.nodes: list[onnx.NodeProto] = []
        self.inputs: dict[str, np.ndarray] = {}
        self.initializers: dict[str, np.ndarray] = {}
        self.computed: list[Value] = []
        self.names = 0

    def name(self) -> str:
        self.names += 1
        return f"v{self.names}"

    def given(self, array: object, dtype: object = None, is_input: bool = False) -> Value:
        array, name = np.asarray(array, dtype), self.name()
        (self.inputs if is_input else self.initializers)[name] = array
        return Value(name, array.dtype, [held(array)] * RUNS)

    def model(self, nodes: list, inputs: dict, stored: dict, outputs: list) -> onnx.ModelProto:
        graph = helper.make_graph(
            nodes,
            "drawn",
            [described(*item) for item in inputs.items()],
            [helper.make_empty_tensor_value_info(name) for name in outputs],
            [numpy_helper.from_array(array, name) for name, array in stored.items()],
        )
        opsets = [helper.make_opsetid("", self.version), helper.make_opsetid("com.microsoft", 1)]
        return helper.make_model(graph, opset_imports=opsets, ir_version=10)

    def noisy(self, runs: list[np.ndarray], floor: float) -> list[np.ndarray]:
        """The further runs get errors in opposite pairs, so that no clamp hides them all."""
        if runs[0].dtype.kind != "f":
            return runs
        shape = (RUNS // 2, *runs[0].shape)
        drawn = self.random.uniform(0.5, 1, shape) * self.random.choice([-ERROR, ERROR], shape)
        return runs[:1] + [
            further(it, runs[0], error * (np.abs(it) + floor))
            for it, error in zip(runs[1:], [*drawn, *-drawn], strict=True)
        ]

    def add(
        self,
        operator: str,
        *inputs: Value | None,
        floor: float | None = None,
        settings: int = 99,
        outputs: int = 1,
        **attributes: object,
    ) -> Value:
        """Gives the node's first output. `ms.` is com.microsoft.

        With a `floor`, the operator is inexact, as if its results were at least that large.
        The inputs from `settings` on are sizes and the like, which no error moves.
        """
        domain, _, operator = operator.rpartition(".")
        node = helper.make_node(
            operator,
            [it.name if it else "" for it in inputs],
            [self.name() for _ in range(outputs)],
            domain=domain and "com.microsoft",
            **attributes,
        )
        given = [it for it in inputs if it]
        moving = [] if floor is None else inputs[:settings]
        fed = {it.name: self.noisy(it.runs, 0) if it in moving else it.runs for it in given}
        feeds = [{name: runs[run] for name, runs in fed.items()} for run in range(RUNS)]
        try:
            declared = {it.name: it.array.astype(it.dtype) for it in given}
            if any(it.dtype == np.float16 for it in given):
                session(self.model([node], declared, {}, list(node.output)))
            alone = session(self.model([node], feeds[0], {}, list(node.output)))
            results = [alone.run(None, feed) for feed in feeds]
        except (*ORT_ERRORS, RuntimeError) as error:
            raise Unsuitable from error
        # What cancels in every run, as `a / 7 / a` does, still rounds by the last bit of `a`.
        if operator in ("Add", "Sub", "Mul", "Div") and not all(it.is_exact for it in given):
            is_off = sum(it.spread() for it in given) > 0
            for run in results[1:]:
                run[0] = further(run[0], results[0][0], np.where(is_off, np.spacing(run[0]), 0))
        is_half = operator != "Cast" and any(it.dtype == np.float16 for it in given)
        made = [
            self.value(name, list(runs), floor, is_half)
            for name, runs in zip(node.output, zip(*results, strict=True), strict=True)
        ]
        self.nodes.append(node)
        self.computed += reversed(made)
        return made[0]

    def value(self, name: str, runs: list, floor: float | None, is_half: bool) -> Value:
        dtype = np.dtype(np.float16) if is_half and runs[0].dtype == np.float32 else runs[0].dtype
        runs = [held(it) for it in runs]
        first, *others = runs if floor is None else self.noisy(runs, floor)
        require(0 < first.size <= 20_000 and first.ndim <= 5)
        if dtype == np.float16:
            others = [rounded(it) if at % 2 == 0 else it for at, it in enumerate(others)]
            # Rounding at each node may by chance leave no error, where rounding at some does.
            if any((it != first).any() for it in others):
                others[1] = np.asarray(first + (others[1] - first) + first * 2.0**-12, np.float32)
        value = Value(name, dtype, [first, *others])
        size = np.abs(first[np.isfinite(first)].astype(np.float64))
        # XLA takes subnormal numbers for 0. And large errors leave no right answer.
        require(not value.is_float or (size[size > 0] >= np.finfo(first.dtype).tiny * 4).all())
        require((value.spread() <= (0.01 * size.max(initial=0) if value.is_float else 0)).all())
        return value

    def finish(self) -> tuple[onnx.ModelProto, dict, list[tuple[str, np.ndarray, np.ndarray]]]:
        """The model, its inputs, and each output's name, value and (perhaps infinite) leeway."""
        read = {name for node in self.nodes for name in node.input}
        leaves = [it for it in self.computed if it.name not in read]
        inputs, stored = (
            {name: array for name, array in arrays.items() if name in read}
            for arrays in (self.inputs, self.initializers)
        )
        model = self.model(self.nodes, inputs, stored, [it.name for it in leaves])
        outputs = []
        for value, result in zip(leaves, session(model).run(None, inputs), strict=True):
            leeway, own = MARGIN * value.spread(), value.array.astype(value.dtype)
            if value.is_float:
                leeway = np.where(leeway > 0, leeway + np.spacing(np.abs(result)), 0)
            # ONNX Runtime does round f16 between some nodes, which may overflow or cross a step.
            gap = np.abs(own.astype(np.float64) - result)
            agrees = (own == result) | (gap <= leeway / 2) | (own != own) & (result != result)
            outputs.append(
                (value.name, result, np.where(agrees, np.nan_to_num(leeway, posinf=np.inf), np.inf))
            )
        return model, inputs, outputs


STATE = onnxruntime.capi.onnxruntime_pybind11_state
ORT_ERRORS = (
    STATE.Fail,
    STATE.InvalidArgument,
    STATE.InvalidGraph,
    STATE.NotImplemented,
    STATE.RuntimeException,
)
