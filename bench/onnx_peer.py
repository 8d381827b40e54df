"""ONNX Runtime's side of the benchmarks. It has the cases of src/network.rs.

Usage: onnx_peer.py MODEL.onnx THREADS [INPUTS]

With INPUTS it only gives one result, and the time from opening the model to having it.
The variable BATCH fixes the dimension `batch`.
"""

import json
import os
import sys
import time

import onnxruntime as ort
from safetensors.numpy import load_file

from driver.cases import serve


def main() -> None:
    model, threads, *once = sys.argv[1:]
    opened = time.perf_counter()
    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_ALL
    options.intra_op_num_threads = int(threads)
    if batch := os.environ.get("BATCH"):
        options.add_free_dimension_override_by_name("batch", int(batch))
    session = ort.InferenceSession(model, options, providers=["CPUExecutionProvider"])
    if once:
        result = session.run(None, load_file(once[0]))[0]
        seconds = time.perf_counter() - opened
        print(json.dumps({"seconds": seconds, "result": result.ravel().tolist()}))
        return
    names = [wanted.name for wanted in session.get_inputs()]
    serve(names, lambda inputs: lambda: session.run(None, inputs)[0])


if __name__ == "__main__":
    main()
