import numpy as np
import pytest
import torch

import zmlc


class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = torch.nn.Sequential(
            torch.nn.Conv2d(3, 8, 3), torch.nn.BatchNorm2d(8), torch.nn.Dropout(), torch.nn.ReLU()
        )
        self.head = torch.nn.Linear(8, 5)

    def forward(self, pixel_values, scale=None):
        features = self.layers(pixel_values).mean((2, 3))
        logits = self.head(features)
        return {"logits": logits if scale is None else logits * scale, "more": (features, None)}


def test_a_module_is_exported_for_inference_and_left_as_it_was(tmp_path, capfd):
    net, x = Net(), torch.randn(5, 3, 8, 8, requires_grad=True)
    net.head.eval()
    path = zmlc.compile(
        net, tmp_path / "m.zmlc", example_inputs=(x[:1],), dims={"batch": [1, 4]}, batch="batch"
    )
    assert net.training and not net.head.training and net.layers[1].num_batches_tracked == 0
    results = zmlc.load(path)(pixel_values=x)
    assert list(results) == ["logits", "more.0"] and capfd.readouterr().out == ""
    assert np.allclose(results["logits"], net.eval()(x)["logits"].detach(), atol=1e-5)


def test_inputs_by_name_with_a_size_that_varies(tmp_path):
    net, inputs = Net().eval(), {"scale": torch.rand(5), "pixel_values": torch.randn(2, 3, 8, 9)}
    flags = {"dynamic_shapes": {"pixel_values": {3: "width"}}, "dims": {"width": [6, 9]}}
    path = zmlc.compile(
        net, tmp_path / "m.zmlc", example_inputs=inputs, output_names=["a", "b"], **flags
    )
    inputs["pixel_values"] = inputs["pixel_values"][..., :6]
    assert np.allclose(zmlc.load(path)(**inputs)["a"], net(**inputs)["logits"].detach(), atol=1e-5)


def test_a_lone_tensor_goes_in_and_out(tmp_path):
    layer, x = torch.nn.Linear(4, 2), torch.randn(3, 4)
    model = zmlc.load(zmlc.compile(layer, tmp_path / "m.zmlc", example_inputs=x))
    result = torch.from_dlpack(model.entry().on_device(x)["result0"])
    assert torch.allclose(result, layer(x), atol=1e-6)


def test_bf16_tensors_need_no_numpy_dtype(same):
    x = torch.randn(3, 2).bfloat16().T
    assert same("2x3xbf16")(x)["result0"].astype("f4").tolist() == x.tolist()


def test_what_cannot_be_exported_says_why(tmp_path):
    path, x = tmp_path / "m.zmlc", torch.ones(2, 7)
    with pytest.raises(zmlc.CompileError, match="PyTorch could not export it: .*shapes"):
        zmlc.compile(torch.nn.Linear(4, 2), path, example_inputs=(x,))
    with pytest.raises(zmlc.ArgumentError, match="no axis is named 'rows'"):
        zmlc.compile(torch.nn.ReLU(), path, example_inputs=(x,), dims={"rows": [1]})
    with pytest.raises(zmlc.ArgumentError, match="needs `example_inputs`"):
        zmlc.compile(torch.nn.ReLU(), path)


class Wrapped(torch.nn.Module):
    def __init__(self, function, **buffers):
        super().__init__()
        self.function, self.seen, self.calls = function, [], 0
        for name, value in buffers.items():
            self.register_buffer(name, value)

    def forward(self, a, b=None):
        return self.function(self, a, b)


def test_one_tensor_may_be_two_examples_in_any_order_and_with_the_negative_bit(tmp_path):
    x = torch.randn(3, dtype=torch.cfloat).conj().imag
    assert x.is_neg()
    module = Wrapped(lambda it, a, b: (b + 0, a.add_(it.shift) - 2 * b), shift=x)
    before = x.tolist()
    model = zmlc.load(zmlc.compile(module, tmp_path / "m.zmlc", example_inputs={"b": x, "a": x}))
    assert [it.name for it in model.entry().signatures[0].inputs] == ["a", "b"]
    results = model(torch.ones(3), x)
    assert x.tolist() == before == results["result0"].tolist() and len(results) == 2
    assert np.allclose(results["result1"], (1 - x).tolist())


def test_a_call_carries_out_a_noted_conjugation(same):
    x = torch.tensor([1 + 2j, 3 - 4j]).conj()
    assert same("2xcomplex<f32>")(x)["result0"].tolist() == [1 - 2j, 3 + 4j]
    assert same("2xf32")(x.imag)["result0"].tolist() == [-2, 4]


def count(module, a, _):
    module.calls += 1
    module.seen.append(a.shape)
    return a * module.calls


def learn_from_the_first(module, a, _):
    if not module.seen:
        module.seen.append(a.mean())
    return a - module.seen[0]


ROWS = {"dims": {"batch": [2, 8]}}
REFUSED = {
    "a buffer": (lambda it, a, _: a + it.total.add_(1e-6), {}, "changes `total` at each call"),
    "an attribute": (count, {}, "differs from the module"),
    "the first input": (learn_from_the_first, {}, "differs from the module"),
    "a branch": (lambda _, a, b: a * 2 if a.shape[0] > 3 else a, ROWS, "with batch = 2"),
    "a branch between buckets": (
        lambda _, a, b: a * 2 if a.shape[0] == 5 else a + 0,
        {**ROWS, "batch": "batch"},
        "with batch = 5",
    ),
    "a branch past the buckets": (
        lambda _, a, b: a * 2 if a.shape[0] > 100 else a + 0,
        {**ROWS, "batch": "batch"},
        "with batch = 101",
    ),
    "no sizes": (lambda _, a, b: -a, {"dynamic_shapes": [{0: "n"}]}, "`dims` gives it no sizes"),
}


@pytest.mark.parametrize("case", REFUSED)
def test_what_would_differ_is_refused_and_changes_nothing(tmp_path, case):
    (function, flags, cause), path = REFUSED[case], tmp_path / "m.zmlc"
    module = Wrapped(function, total=(total := torch.zeros(3)))
    path.write_text("old")
    with pytest.raises(zmlc.Error, match=cause):
        zmlc.compile(module, path, example_inputs=torch.zeros(4, 3), **flags)
    assert (module.total is total, total.sum(), module.seen, module.calls) == (True, 0, [], 0)
    assert path.read_text() == "old" and list(tmp_path.iterdir()) == [path]


class Encoder(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = torch.nn.Embedding(50, 16)
        layer = torch.nn.TransformerEncoderLayer(16, 2, 32, batch_first=True)
        self.layers, self.head = torch.nn.TransformerEncoder(layer, 1), torch.nn.Linear(16, 50)
        self.head.weight = self.embed.weight

    def forward(self, ids, mask, last, scale=1.0):
        hidden = self.layers(self.embed(ids), src_key_padding_mask=mask == 0) * scale
        picked = hidden.gather(1, last[:, None, None].expand(-1, 1, 16))[:, 0]
        return hidden, self.head(picked).argmax(-1)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_masks_indices_and_narrow_floats_raise_no_false_alarm(tmp_path, dtype):
    module, mask = Encoder().to(dtype), torch.tensor([[1] * 6, [0] * 4 + [1] * 2])
    inputs = torch.randint(50, (2, 6)), mask, torch.tensor([5, 4]), 2.0
    both = {0: "batch", 1: "n"}
    flags = {"dims": {"batch": 2, "n": [3, 8]}, "dynamic_shapes": [both, both, {0: "batch"}, None]}
    zmlc.compile(module, tmp_path / "m.zmlc", example_inputs=inputs, **flags)
    assert module.head.weight is module.embed.weight


def test_a_fixed_input_is_compared_at_its_fixed_value(tmp_path):
    np.savez(tmp_path / "fix.npz", b=np.full(3, 5, "f4"))
    module, path, x = Wrapped(lambda _, a, b: a * b), tmp_path / "m.zmlc", torch.ones(3)
    zmlc.compile(module, path, example_inputs=(x, x), fix=tmp_path / "fix.npz")
    assert zmlc.load(path)(x)["result0"].tolist() == [5] * 3


def test_nearest_resizing_breaks_ties_as_pytorch_does(tmp_path):
    module = Wrapped(lambda _, a, b: torch.nn.functional.interpolate(a, 4))
    x = torch.arange(14.0).view(1, 1, 14)
    model = zmlc.load(zmlc.compile(module, tmp_path / "m.zmlc", example_inputs=x))
    assert model(x)["result0"].ravel().tolist() == [0, 3, 7, 10]


def test_an_index_fails_a_call_where_pytorch_refuses_it(tmp_path):
    def look_up(module, a, b):
        return torch.nn.functional.embedding(a, module.table) + module.table[b]

    module, ids = Wrapped(look_up, table=torch.arange(4.0).view(4, 1)), torch.tensor([1])
    model = zmlc.load(zmlc.compile(module, tmp_path / "m.zmlc", example_inputs=(ids, ids)))
    assert model([2], [-1])["result0"] == [[5]]
    for wrong in -1, 4, -1_000_000:
        with pytest.raises(zmlc.Error, match="is outside a table of size 4"):
            model([wrong], [0])


def test_ranges_need_no_other_declaration(tmp_path):
    net, axes = Net().eval(), [{0: "batch", 2: "height", 3: "width"}]
    dims = {"batch": range(1, 5), "height": range(3, 50), "width": range(3, 70)}
    flags = {"example_inputs": torch.randn(2, 3, 8, 9), "dynamic_shapes": axes, "dims": dims}
    model = zmlc.load(zmlc.compile(net, tmp_path / "m.zmlc", **flags))
    for sizes in (1, 3, 3, 3), (3, 3, 17, 61), (4, 3, 49, 5):
        x = torch.randn(sizes)
        assert np.allclose(model(x)["logits"], net(x)["logits"].detach(), atol=1e-5)


def test_a_branch_on_a_size_within_a_range_is_refused(tmp_path):
    class Branching(torch.nn.Module):
        def forward(self, x):
            return x * 2 if len(x) > 37 else x + 1

    flags = {"example_inputs": torch.randn(4, 2), "dims": {"batch": range(1, 41)}}
    with pytest.raises(zmlc.CompileError, match="differs from the module"):
        zmlc.compile(Branching(), tmp_path / "m.zmlc", **flags)


def test_a_mask_chooses_how_many_results_there_are(tmp_path):
    class Positive(torch.nn.Module):
        def forward(self, x):
            return x[x > 0].softmax(0)

    flags = {"example_inputs": torch.randn(4, 3), "dims": {"batch": range(1, 30)}}
    model, x = zmlc.load(zmlc.compile(Positive(), tmp_path / "m.zmlc", **flags)), torch.randn(9, 3)
    assert np.allclose(model(x)["result0"], Positive()(x), atol=1e-6)
