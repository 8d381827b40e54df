"""Writes the fuzzer's first ONNX models. Inputs that shapes may need are initializers in them.

Usage: seeds.py FOLDER
"""

import sys
from pathlib import Path

import onnx
from cases import NODE_TESTS, own_models

if __name__ == "__main__":
    folder = Path(sys.argv[1])
    for name, (model, _) in own_models().items():
        onnx.save(model, folder / name)
    for test in NODE_TESTS.iterdir():
        model = onnx.load(test / "model.onnx")
        for at, value in enumerate(model.graph.input):
            file = test / f"test_data_set_0/input_{at}.pb"
            if at > 0 and value.type.HasField("tensor_type") and file.stat().st_size < 100:
                model.graph.initializer.append(onnx.load_tensor(file))
        if model.ByteSize() < 4096:
            onnx.save(model, folder / test.name)
