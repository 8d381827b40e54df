import jax
import jax.numpy as jnp
import numpy as np
import pytest

import zmlc


def net(params, x, shift):
    hidden = jax.nn.gelu(x @ params["layers"][0] + shift)
    return hidden @ params["layers"][1].astype("f4"), hidden.sum(1)


def test_a_function_gets_its_weights_and_a_bucket_for_each_size(tmp_path):
    normal = np.random.default_rng(0).standard_normal
    layers = [normal((32, 16), "f4").T, jnp.asarray(normal((32, 3)), "bfloat16")]
    params, x, shift = {"layers": layers, "unused": jnp.ones(2)}, normal((7, 16)), normal((7, 32))
    inputs, flags = (jnp.asarray(x), jnp.asarray(shift)), {"dims": {"n": [1, 4]}, "batch": "n"}
    path = zmlc.compile(net, tmp_path / "m.zmlc", params=params, example_inputs=inputs, **flags)
    model = zmlc.load(path)
    assert [it.inputs[1][::2] for it in model.entry().signatures] == [
        ("shift", (n, 32)) for n in (1, 4)
    ]
    for got, expected in zip(model(*inputs).values(), net(params, *inputs), strict=True):
        assert np.allclose(got, expected, atol=1e-4)


def test_names_trees_and_donation_survive(tmp_path):
    step = jax.jit(lambda x, state: state["a"] - x * state["b"], donate_argnames="state")
    inputs = {"x": jnp.full(4, 3.0), "state": {"b": jnp.ones(4), "a": jnp.zeros(4)}}
    with pytest.warns(UserWarning, match="donated"):
        model = zmlc.load(zmlc.compile(step, tmp_path / "m.zmlc", example_inputs=inputs))
    assert [it.name for it in model.entry().signatures[0].inputs if it.donated] == ["state.a"]
    result = model(x=inputs["x"], **{"state.a": [10] * 4, "state.b": [2] * 4})["result0"]
    assert result.tolist() == [4] * 4


def test_what_cannot_be_traced_says_why(tmp_path):
    with pytest.raises(zmlc.CompileError, match="JAX could not export it: .*boolean"):
        zmlc.compile(lambda x: x if x else -x, tmp_path / "m.zmlc", example_inputs=1.0)
