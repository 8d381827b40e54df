"""Writes the ONNX cases that tests/suite/onnx/cases.rs runs.

Usage: cases.py standard|newest|runtime FOLDER
       cases.py random FOLDER FIRST_SEED END_SEED
       cases.py ranged FOLDER SET [ARGUMENT...]

`standard` is the node tests of the last onnx package that shipped them. `newest` is those that the
current one generates for later opsets. `runtime` is small models of our own, with ONNX Runtime's
results, and `random` is a drawn graph for each seed, likewise.
`ranged` is one of those sets, with ranges around the sizes of the inputs.
Each line of FOLDER/cases.jsonl is one case.
"""

import json
import re
import sys
from collections.abc import Iterator
from pathlib import Path

import following
import microsoft
import models
import numpy as np
import onnx
from builder import CASES, session
from onnx import TensorProto, numpy_helper
from onnx.backend.test.case.node import collect_testcases
from random_nodes import drawn

# `make` unpacks that older package here.
NODE_TESTS = Path(sys.prefix) / "older/onnx/backend/test/data/node"
NEWEST_OPSET_THERE = 27
DTYPES = {
    "bool": "bool",
    "bfloat16": "bf16",
    "float8_e4m3fn": "f8e4m3fn",
    "float8_e5m2": "f8e5m2",
    **{f"float{bits}": f"f{bits}" for bits in (16, 32, 64)},
    **{f"int{bits}": f"i{bits}" for bits in (4, 8, 16, 32, 64)},
    **{f"uint{bits}": f"u{bits}" for bits in (4, 8, 16, 32, 64)},
}
PLAIN_TYPES = {*range(1, 14), TensorProto.BFLOAT16} - {TensorProto.STRING}
# PyTorch and ONNX Runtime agree with each other on these, and not with the stored results.
OVERRULED = {f"test_resize_downsample_scales_{it}_align_corners" for it in ("linear", "cubic")}


def encoded(name: str, array: np.ndarray) -> dict | None:
    """None for a type that zmlc lacks."""
    dtype = DTYPES.get(array.dtype.name)
    data = array.tobytes().hex()
    return dtype and {"name": name, "dtype": dtype, "sizes": array.shape, "data": data}


def results(model: onnx.ModelProto, inputs: dict[str, np.ndarray]) -> list:
    outputs = zip(model.graph.output, session(model).run(None, inputs), strict=True)
    return [encoded(output.name, array) for output, array in outputs]


def is_plain(name: str, model: onnx.ModelProto) -> bool:
    """Ordinary tensors, the standard's domains and nothing random."""
    graph = model.graph
    types = {value.type.tensor_type.elem_type for value in [*graph.input, *graph.output]}
    operators = {node.op_type for node in graph.node}
    return (
        types <= PLAIN_TYPES
        and all(node.domain in ("", "ai.onnx.ml") for node in graph.node)
        and "ImageDecoder" not in operators
        and not is_random(name)
    )


def is_random(name: str) -> bool:
    """Its stored results are one draw, which no other runtime repeats."""
    return bool(re.search("bernoulli|^test_random|training_dropout(?!_zero)", name))


def standard(_: Path) -> Iterator[dict]:
    def stored(folder: Path, kind: str, values: list) -> list:
        return [
            encoded(it.name, numpy_helper.to_array(onnx.load_tensor(folder / f"{kind}_{at}.pb")))
            if it.type.HasField("tensor_type")
            else None
            for at, it in enumerate(values)
        ]

    def of_runtime(model: onnx.ModelProto, folder: Path) -> list:
        inputs = {
            it.name: numpy_helper.to_array(onnx.load_tensor(folder / f"input_{at}.pb"))
            for at, it in enumerate(model.graph.input)
        }
        return results(model, inputs)

    for folder in sorted(NODE_TESTS.iterdir()):
        model, data = onnx.load(folder / "model.onnx"), folder / "test_data_set_0"
        yield {
            "name": folder.name,
            "model": str(folder / "model.onnx"),
            "required": is_plain(folder.name, model),
            "absolute": 1e-5,
            "random": is_random(folder.name),
            "inputs": stored(data, "input", model.graph.input),
            "outputs": of_runtime(model, data)
            if folder.name in OVERRULED
            else stored(data, "output", model.graph.output),
        }


def newest(folder: Path) -> Iterator[dict]:
    def stored(arrays: list, values: list) -> list:
        return [
            encoded(it.name, as_array(array)) if it.type.HasField("tensor_type") else None
            for array, it in zip(arrays, values, strict=True)
        ]

    def as_array(it: object) -> np.ndarray:
        return numpy_helper.to_array(it) if isinstance(it, TensorProto) else np.asarray(it)

    for case in collect_testcases(None):
        model, (inputs, outputs) = case.model, case.data_sets[0]
        # These cast floats that are out of range, which the standard leaves undefined.
        if re.fullmatch(r"test_cast_FLOAT(16)?_to_U?INT4", case.name):
            continue
        if any(it.domain == "" and it.version > NEWEST_OPSET_THERE for it in model.opset_import):
            onnx.save(model, folder / f"{case.name}.onnx")
            yield {
                "name": case.name,
                "model": str(folder / f"{case.name}.onnx"),
                "required": is_plain(case.name, model),
                "absolute": 1e-5,
                "random": is_random(case.name),
                "inputs": stored(inputs, model.graph.input),
                "outputs": stored(outputs, model.graph.output),
            }


def own_models() -> dict[str, tuple[onnx.ModelProto, dict[str, np.ndarray]]]:
    for group in (*models.GROUPS, *microsoft.GROUPS, *following.GROUPS):
        group()
    return CASES


def runtime(folder: Path) -> Iterator[dict]:
    for name, (model, inputs) in own_models().items():
        onnx.save(model, folder / f"{name}.onnx")
        yield {
            "name": name,
            "model": str(folder / f"{name}.onnx"),
            "required": True,
            "absolute": 1e-4,
            "inputs": [encoded(*item) for item in inputs.items()],
            "outputs": results(model, inputs),
        }


def random(folder: Path, first: str, end: str) -> Iterator[dict]:
    np.seterr(all="ignore")
    for seed in range(int(first), int(end)):
        model, inputs, outputs = drawn(seed)
        onnx.save(model, folder / f"{seed}.onnx")
        yield {
            "name": f"seed {seed}",
            "model": str(folder / f"{seed}.onnx"),
            "required": True,
            "absolute": 0,
            "without_kernels": seed % 4 == 3,
            "inputs": [encoded(*item) for item in inputs.items()],
            "outputs": [encoded(name, array) for name, array, _ in outputs],
            "leeway": [encoded(name, leeway) for name, _, leeway in outputs],
        }


def ranged(folder: Path, name: str, *rest: str) -> Iterator[dict]:
    """The inputs stay as they are, so each lies somewhere inside a bucket."""
    for case in SETS[name](folder, *rest):
        rng = np.random.default_rng(list(case["name"].encode()))
        model, ranges = onnx.load(case["model"]), {}
        for at, value in enumerate(model.graph.input):
            kind = value.type.tensor_type
            is_list = len(kind.shape.dim) == 1 and at > 0
            for axis, dim in enumerate([] if is_list else kind.shape.dim):
                size = dim.dim_value
                # Axes of one size mostly share a name. One of size 1 may be broadcast.
                key = f"n{size}" + f"_{at}_{axis}" * (rng.random() < 0.15)
                is_open = rng.random() < (0.8 if key in ranges or at == 0 else 0.3)
                if size > 1 and is_open and (key in ranges or len(ranges) < 3):
                    low = rng.choice([0, 1, 1, size, rng.integers(1, size + 1)])
                    ranges.setdefault(key, f"{key}={low}..{size + rng.integers(1, size + 9)}")
                    dim.dim_param = key
        if ranges and case["required"]:
            onnx.save(model, path := folder / f"ranged {case['name']}.onnx")
            yield case | {"model": str(path), "dims": list(ranges.values())}


SETS = {it.__name__: it for it in (standard, newest, runtime, random, ranged)}

if __name__ == "__main__":
    folder = Path(sys.argv[2])
    with (folder / "cases.jsonl").open("w") as lines:
        lines.writelines(json.dumps(it) + "\n" for it in SETS[sys.argv[1]](folder, *sys.argv[3:]))
