"""zmlc's side of the benchmarks from Python. It has the cases of src/network.rs.

Usage: python_side.py MODEL.zmlc [CALLS]

With CALLS it only makes that many, after a warm-up, and prints the bytes by which memory grew.
"""

import pathlib
import resource
import sys

import numpy as np

import zmlc
from driver.cases import serve


def resident() -> int:
    return int(pathlib.Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize()


def main() -> None:
    model = zmlc.load(sys.argv[1], strict=True)
    inputs, (output, *_) = model.entry().signatures[0]
    if len(sys.argv) == 2:
        serve([it.name for it in inputs], lambda arrays: lambda: model(**arrays)[output.name])
        return
    array, count = np.ones(inputs[0].shape, inputs[0].dtype), int(sys.argv[2])
    for calls in count // 10, count:
        before = resident()
        for _ in range(calls):
            model(array)
    print(resident() - before)


if __name__ == "__main__":
    main()
