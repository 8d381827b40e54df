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
