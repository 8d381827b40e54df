"""OpenVINO's side of the benchmarks. It has the cases of src/network.rs.

Usage: openvino_peer.py MODEL.onnx THREADS BATCH f32|default
"""

import sys

import openvino

from driver.cases import serve


def main() -> None:
    path, threads, batch, precision = sys.argv[1:]
    core = openvino.Core()
    model = core.read_model(path)
    model.reshape({it: [int(batch), *it.partial_shape[1:]] for it in model.inputs})
    settings = {"INFERENCE_NUM_THREADS": threads, "PERFORMANCE_HINT": "LATENCY"}
    # Otherwise it would leave out the second thread of a core, and use fewer than the other sides.
    settings["ENABLE_HYPER_THREADING"] = "YES"
    if precision == "f32":
        settings["INFERENCE_PRECISION_HINT"] = "f32"
    request = core.compile_model(model, "CPU", settings).create_infer_request()
    names = [it.any_name for it in model.inputs]
    serve(names, lambda inputs: lambda: request.infer(inputs, share_inputs=True)[0])


if __name__ == "__main__":
    main()
