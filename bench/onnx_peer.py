"""ONNX Runtime's side of the benchmarks. It has the cases of src/network.rs.

Usage: onnx_peer.py MODEL.onnx THREADS [INPUTS]

With INPUTS it only gives one result, and the time from opening the model to having it.
"""

import json
import sys
import time

import onnxruntime as ort
from safetensors.numpy import load_file

WINDOW = 0.25


def main() -> None:
    model, threads, *once = sys.argv[1:]
    opened = time.perf_counter()
    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_ALL
    options.intra_op_num_threads = int(threads)
    session = ort.InferenceSession(model, options, providers=["CPUExecutionProvider"])
    if once:
        result = session.run(None, load_file(once[0]))[0]
        seconds = time.perf_counter() - opened
        print(json.dumps({"seconds": seconds, "result": result.ravel().tolist()}))
        return
    for line in sys.stdin:
        case, file = line.split()
        arrays = load_file(file)
        inputs = {wanted.name: arrays[wanted.name] for wanted in session.get_inputs()}
        if case == "result":
            # A warm-up takes two runs: one plans the memory for a shape, and one allocates it.
            session.run(None, inputs)
            answer = {"result": session.run(None, inputs)[0].ravel().tolist()}
        elif case == "time":
            start, calls = time.perf_counter(), 0
            while time.perf_counter() - start < WINDOW:
                session.run(None, inputs)
                calls += 1
            answer = {"seconds": (time.perf_counter() - start) / calls}
        else:
            sys.exit(f"unknown case {case}")
        print(json.dumps(answer), flush=True)


if __name__ == "__main__":
    main()
