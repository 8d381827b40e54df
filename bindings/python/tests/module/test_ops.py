import os
import pickle
import subprocess
from pathlib import Path

import numpy as np
import pytest

import zmlc
from zmlc._program import environment


@pytest.fixture(scope="module")
def artifact(tmp_path_factory):
    """That of examples/custom_call, whose op weighs red, green and blue in thousandths."""
    path = tmp_path_factory.mktemp("ops") / "grey.zmlc"
    example = Path(os.environ["ZMLC_TEST_EXAMPLES"], "custom_call")
    subprocess.run([example, "--export", path], check=True, env=environment())
    return path


def grey(inputs, outputs, weights):
    outputs[0][...] = inputs[0].astype(np.int32) @ weights // 1000


def call(model):
    shape = model.entry().signatures[0].inputs[0].shape
    (result,) = model(np.full(shape, [255, 170, 0], np.uint8)).values()
    return set(result.tolist())


def test_a_function_serves_a_custom_op_and_pickles_with_its_model(artifact):
    model = zmlc.load(artifact, ops=[zmlc.CustomOp("example.grey", grey)])
    assert call(model) == call(pickle.loads(pickle.dumps(model))) == {176}


def test_mistakes_in_an_op_are_errors(artifact):
    for function, cause in (lambda *_: 1 / 0, "division by zero"), (lambda x, *_: x, "must fill"):
        with pytest.raises(zmlc.RunError, match=cause):
            call(zmlc.load(artifact, ops=[zmlc.CustomOp("example.grey", function)]))
    for ops in [], [zmlc.CustomOp("example.grey", grey, version=9)]:
        with pytest.raises(zmlc.Error, match="example.grey"):
            call(zmlc.load(artifact, ops=ops))
    with pytest.raises(zmlc.ArgumentError, match="CustomOp"):
        zmlc.load(artifact, ops=[grey])
