"""Quantizes exported models of the zoo with ONNX Runtime's tools, at their defaults.

Usage: python -m zoo.quantize FOLDER NAME-FORM...
"""

import logging
import pathlib
import sys

import numpy as np
import onnx
from onnxruntime import quantization

from zoo.catalog import MODELS, Entry

EXAMPLES = 4


class Examples(quantization.CalibrationDataReader):  # type: ignore[misc]
    def __init__(self, entry: Entry) -> None:
        rng = np.random.default_rng(2)
        self.left = iter([entry.draw(rng, 1) for _ in range(EXAMPLES)])

    def get_next(self) -> object:
        return next(self.left, None)


def quantize(source: pathlib.Path, entry: Entry, form: str, path: pathlib.Path) -> None:
    model = onnx.load(source)
    # The exporter's shapes contradict those that the tools infer for a transposed matrix.
    del model.graph.value_info[:]
    if form == "dynamic":
        quantization.quantize_dynamic(model, path, op_types_to_quantize=["MatMul", "Gemm"])
        return
    # Unsigned activations and signed weights are the fastest choice for both peers.
    quantization.quantize_static(
        model,
        path,
        Examples(entry),
        quant_format=quantization.QuantFormat.from_string(form),
        per_channel=True,
        activation_type=quantization.QuantType.QUInt8,
    )


def main(folder: pathlib.Path, names: list[str]) -> None:
    logging.disable(logging.WARNING)
    for name, form in (it.split("-") for it in names):
        partial = folder / name / "partial.onnx"
        quantize(folder / name / "model.onnx", MODELS[name], form, partial)
        partial.replace(folder / name / f"{form}.onnx")


if __name__ == "__main__":
    main(pathlib.Path(sys.argv[1]), sys.argv[2:])
