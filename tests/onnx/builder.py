"""Building small models with their inputs, which collect in `CASES`."""

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper, parser

CASES: dict[str, tuple[onnx.ModelProto, dict[str, np.ndarray]]] = {}
DOMAINS = {"": "", "ms": "com.microsoft", "ml": "ai.onnx.ml"}
RANDOM = np.random.default_rng(0)


class Stored:
    """An input that is an initializer."""

    def __init__(self, array: np.ndarray) -> None:
        self.array = array


def f32(*shape: int) -> np.ndarray:
    return RANDOM.standard_normal(shape).astype(np.float32)


def ints(dtype: type, low: int, high: int, *shape: int) -> np.ndarray:
    return RANDOM.integers(low, high, shape).astype(dtype)


def weight(*shape: int) -> Stored:
    return Stored(f32(*shape) / 3)


def fixed(values: object, dtype: type = np.int64) -> Stored:
    return Stored(np.array(values, dtype))


def session(model: onnx.ModelProto) -> onnxruntime.InferenceSession:
    """It runs the nodes as they are written."""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level = 4
    options.intra_op_num_threads = 1
    return onnxruntime.InferenceSession(model.SerializeToString(), options)


def add(name: str, model: onnx.ModelProto, inputs: dict[str, np.ndarray]) -> None:
    model.ir_version = 10
    CASES[f"{len(CASES):03}_{name}"] = model, inputs


def node(
    operator: str, *inputs: object, outputs: str = "y", version: int = 21, **rest: object
) -> None:
    """One node. `ms.` and `ml.` are domains; None is an input left out, and `_` an output."""
    domain, _, operator = operator.rpartition(".")
    names = ["" if value is None else f"x{at}" for at, value in enumerate(inputs)]
    given = dict(zip(names, inputs, strict=True))
    fed = {name: np.asarray(it) for name, it in given.items() if name and type(it) is not Stored}
    made = [name.strip("_") for name in outputs.split()]
    graph = helper.make_graph(
        [helper.make_node(operator, names, made, domain=DOMAINS[domain], **rest)],
        operator,
        [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(it.dtype), it.shape)
            for name, it in fed.items()
        ],
        [helper.make_empty_tensor_value_info(name) for name in made if name],
        [
            numpy_helper.from_array(it.array, name)
            for name, it in given.items()
            if type(it) is Stored
        ],
    )
    opsets = [helper.make_opsetid("", version), helper.make_opsetid("com.microsoft", 1)]
    opsets.append(helper.make_opsetid("ai.onnx.ml", 3))
    add(operator, helper.make_model(graph, opset_imports=opsets), fed)


def text(name: str, source: str, opset: int = 18, **inputs: object) -> None:
    model = parser.parse_model(f'<opset_import: ["": {opset}, "local": 1]> {source}')
    add(name, model, {name: np.asarray(value) for name, value in inputs.items()})
