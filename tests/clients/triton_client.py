"""Triton's own package against the server at the given address. tests/suite/server runs it."""

import itertools
import sys
import unittest

import numpy as np
from tritonclient import http, utils

CLIENT = http.InferenceServerClient(sys.argv.pop(), concurrency=4)


def key() -> dict[str, dict[str, str]]:
    """New for each call, since the client adds its own headers."""
    return {"headers": {"Authorization": "Bearer sesame"}}


def inputs(binary: bool, **arrays: np.ndarray) -> list[http.InferInput]:
    made = []
    for name, array in arrays.items():
        made.append(http.InferInput(name, array.shape, utils.np_to_triton_dtype(array.dtype)))
        made[-1].set_data_from_numpy(array, binary_data=binary)
    return made


def rows(count: int) -> dict[str, np.ndarray]:
    x = np.random.default_rng(count).standard_normal((count, 3), np.float32)
    counts = np.arange(2 * count).reshape(count, 2) << 50
    return {"x": x, "counts": counts, "gain": np.array(3, np.float32)}


class Client(unittest.TestCase):
    def check(self, result: http.InferResult, given: dict[str, np.ndarray]) -> None:
        np.testing.assert_array_equal(result.as_numpy("scaled"), given["x"].T * 3, strict=True)
        np.testing.assert_array_equal(result.as_numpy("total"), given["counts"].sum(1), strict=True)

    def test_health_and_metadata(self) -> None:
        self.assertTrue(CLIENT.is_server_live() and CLIENT.is_server_ready())
        self.assertTrue(CLIENT.is_model_ready("rows", "1", **key()))
        self.assertFalse(CLIENT.is_model_ready("columns", **key()))
        self.assertIn("binary_tensor_data", CLIENT.get_server_metadata(**key())["extensions"])
        self.assertEqual(CLIENT.get_model_metadata("rows", **key())["inputs"][1]["shape"], [-1, 2])

    def test_json_and_binary_in_every_mix(self) -> None:
        for sent, first, second in itertools.product((False, True), repeat=3):
            given, wanted = rows(11), (("total", first), ("scaled", second))
            outputs = [http.InferRequestedOutput(name, binary) for name, binary in wanted]
            self.check(CLIENT.infer("rows", inputs(sent, **given), outputs=outputs, **key()), given)

    def test_requests_at_once(self) -> None:
        cases = [rows(count) for count in range(1, 9)]
        pending = [CLIENT.async_infer("rows", inputs(True, **given), **key()) for given in cases]
        for request, given in zip(pending, cases, strict=True):
            self.check(request.get_result(), given)

    def test_halves_and_bools(self) -> None:
        result = CLIENT.infer("rows:negative", inputs(True, arg0=np.float16([-2, np.inf])), **key())
        self.assertEqual(result.as_numpy("result0").tolist(), [2, -np.inf])
        self.assertEqual(result.as_numpy("result1").tolist(), [True, False])

    def test_errors(self) -> None:
        with self.assertRaisesRegex(utils.InferenceServerException, "must be FP32"):
            CLIENT.infer("rows", inputs(True, **(rows(1) | {"x": np.zeros((1, 3))})), **key())


unittest.main()
