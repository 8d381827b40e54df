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


def attention(x):
    scores = jnp.where(jnp.tril(jnp.ones((x.shape[1],) * 2, bool)), x @ x.mT / x.shape[1], -1e9)
    mixed = jax.nn.standardize(jax.nn.softmax(scores) @ x)
    return jax.nn.gelu(mixed, approximate=False).mean(1), jax.nn.softplus(x).reshape(-1, 3)


def windows(x):
    kernel, names = jnp.sin(jnp.arange(3 * 6 * 4.0)).reshape(3, 6, 4), ("NWC", "WIO", "NWC")
    y = jax.lax.conv_general_dilated(x, kernel, [2], "SAME", dimension_numbers=names)
    wide = jax.lax.conv_transpose(x, kernel, [2], "VALID")
    pooled = jax.lax.reduce_window(y, -jnp.inf, jax.lax.max, (1, 3, 1), (1, 2, 1), "SAME")
    return pooled, wide, jax.lax.reduce_window(x, 0.0, jax.lax.add, (1, 2, 2), (1, 1, 2), "VALID")


def indexing(x):
    ids = (x[..., 0] * 5).astype(int)
    table, row = jnp.arange(21.0).reshape(7, 3), x[0]
    counts = jnp.zeros(7).at[ids].add(x[..., 1])
    moved = jax.lax.dynamic_update_slice(row, 2 * row[:2], (ids[0, 0], 0))
    taken = jnp.take_along_axis(x, jnp.argsort(x, 1), 1), jnp.take(table, ids, 0, fill_value=-1)
    parts = x[:, ::-2, 1:], jnp.pad(x, ((0, 0), (1, 2), (0, 0))), jnp.concatenate([x, x[:, 1:]], 1)
    return table[ids], counts, moved, taken, parts, x.cumsum(1), x.argmax(1), jax.lax.top_k(x, 2)


def loops(x):
    def step(state, item):
        return (state := jnp.tanh(state + item)), state.sum(-1)

    last, sums = jax.lax.scan(step, x[:, 0], x.swapaxes(0, 1), reverse=True)
    halved = jax.lax.while_loop(lambda it: abs(it).sum() > 1, lambda it: it / 2, x)
    return last, sums, halved, jax.lax.cond(x.sum() > 0, jnp.expm1, jnp.round, x)


@pytest.mark.parametrize("function", [attention, windows, indexing, loops])
def test_ranges_give_the_functions_results_at_every_size(tmp_path, function):
    normal = np.random.default_rng(0).standard_normal
    path = zmlc.compile(
        function,
        tmp_path / "m.zmlc",
        example_inputs=normal((2, 5, 6), "f4"),
        dynamic_shapes=[{0: "rows", 1: "steps"}],
        dims={"rows": range(1, 6), "steps": range(3, 41)},
    )
    model = zmlc.load(path)
    assert model.entry().ranges == {"rows": range(1, 6), "steps": range(3, 41)}
    for sizes in (1, 3), (3, 18), (5, 40):
        x = jnp.asarray(normal((*sizes, 6), "f4"))
        for got, expected in zip(model(x).values(), jax.tree.leaves(function(x)), strict=True):
            assert got.shape == expected.shape and np.allclose(got, expected, atol=1e-4)
    with pytest.raises(zmlc.ArgumentError, match="`steps` is 41 .* range 3..40"):
        model(np.ones((1, 41, 6), "f4"))


def test_weights_go_with_a_range(tmp_path):
    layers = [jnp.ones((16, 32)) / 9, jnp.ones((32, 3), "bfloat16")]
    params, inputs = {"layers": layers}, (jnp.ones((7, 16)), jnp.ones((7, 32)))
    flags = {"params": params, "example_inputs": inputs, "dims": {"batch": range(1, 100)}}
    model = zmlc.load(zmlc.compile(net, tmp_path / "m.zmlc", **flags))
    assert np.allclose(model(*inputs)["result0"], net(params, *inputs)[0], rtol=1e-5)


def test_what_has_no_form_for_a_range_is_named(tmp_path):
    def spectrum(x):
        return jnp.fft.rfft(x).real

    path, x = tmp_path / "m.zmlc", jnp.ones((2, 8))
    with pytest.raises(
        zmlc.CompileError, match="cannot have ranges, because of the type complex64"
    ):
        zmlc.compile(spectrum, path, example_inputs=x, dims={"batch": range(1, 100)})
    zmlc.compile(spectrum, path, example_inputs=x, dims={"batch": range(1, 4)})
    assert len(zmlc.load(path).entry().signatures) == 3
