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


def test_inputs_have_the_order_of_the_parameters_and_static_ones_are_none(tmp_path):
    def scaled(params, z, times, a):
        return params["w"] * z - times * a

    step = jax.jit(scaled, static_argnums=2, donate_argnums=(0, 1))
    x, path = jnp.ones(2), tmp_path / "m.zmlc"
    for examples in {"a": x, "times": 3, "z": x}, (x, 3, x):
        zmlc.compile(step, path, params={"w": x}, example_inputs=examples)
        assert zmlc.load(path)([10, 20], [1, 2])["result0"].tolist() == [7, 14]
    assert x.tolist() == [1, 1]


def test_a_branch_on_a_size_holds_for_buckets_and_is_refused_between_them(tmp_path):
    def branching(x):
        return x * 2 if x.shape[0] > 3 else x + 1

    flags, path = {"example_inputs": jnp.ones(4), "dims": {"batch": [2, 4]}}, tmp_path / "m.zmlc"
    model = zmlc.load(zmlc.compile(branching, path, **flags))
    assert [model([3] * size)["result0"][0] for size in (2, 4)] == [4, 6]
    written = path.read_bytes()
    with pytest.raises(zmlc.CompileError, match="batch"):
        zmlc.compile(branching, path, batch="batch", **flags)
    with pytest.raises(zmlc.CompileError, match="with batch = 3"):
        zmlc.compile(lambda x: x * (1 + (len(x) == 3)), path, batch="batch", **flags)
    assert path.read_bytes() == written


def test_state_is_refused_and_rounding_is_not(tmp_path):
    seen, path, x = [], tmp_path / "m.zmlc", jnp.linspace(1, 2, 64)
    with pytest.raises(zmlc.CompileError, match="differs from the function"):
        zmlc.compile(lambda x: seen.append(0) or x * len(seen), path, example_inputs=x)

    def noisy(x, key, scale):
        noise = jax.random.normal(key, x.shape).astype("bfloat16") * scale
        return jnp.sin(1e6 * x / 3 + x), noise, jnp.log(x - 1.5)

    zmlc.compile(noisy, path, example_inputs=(x, jax.random.key(0), 0.5))
