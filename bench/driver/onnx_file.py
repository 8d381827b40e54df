"""Writing ONNX files in the ops that PyTorch's exporter uses, and counting their arithmetic."""

import math
import pathlib

import numpy as np
import onnx
from onnx import helper, numpy_helper

Arrays = dict[str, np.ndarray]

OPSET = 17


class Graph:
    """A network with one f32 input of a fixed shape. A value is known by its name, and a layer by
    the prefix of its weights, which are laid out as in PyTorch."""

    def __init__(self, weights: Arrays, input_name: str, shape: tuple[int, ...]) -> None:
        self.weights = weights
        self.input = helper.make_tensor_value_info(input_name, onnx.TensorProto.FLOAT, shape)
        self.nodes: list[onnx.NodeProto] = []
        self.constants: list[onnx.TensorProto] = []

    def constant(self, value: np.ndarray | float) -> str:
        name = f"constant{len(self.constants)}"
        array = value if isinstance(value, np.ndarray) else np.array(value, np.float32)
        self.constants.append(numpy_helper.from_array(array, name))
        return name

    def op(self, kind: str, *inputs: str | np.ndarray | float, **attributes: object) -> str:
        """An input that is no name becomes a constant."""
        names = [value if isinstance(value, str) else self.constant(value) for value in inputs]
        output = f"{kind}{len(self.nodes)}"
        node = helper.make_node(kind, names, [output], output)
        node.attribute.extend(helper.make_attribute(*pair) for pair in attributes.items())
        self.nodes.append(node)
        return output

    def weight_and_bias(self, layer: str) -> list[np.ndarray]:
        """Only the weight, if the layer has no bias."""
        bias = self.weights.get(f"{layer}.bias")
        return [self.weights[f"{layer}.weight"], *([] if bias is None else [bias])]

    def conv(self, x: str, layer: str, stride: int = 1, groups: int = 1) -> str:
        """Padded by half of the kernel."""
        arrays = self.weight_and_bias(layer)
        kernel = arrays[0].shape[2:]
        pads, strides = [size // 2 for size in kernel] * 2, [stride] * len(kernel)
        return self.op(
            "Conv", x, *arrays, kernel_shape=kernel, pads=pads, strides=strides, group=groups
        )

    def conv_norm(self, x: str, layer: str, stride: int = 1, groups: int = 1) -> str:
        parts = ("weight", "bias", "running_mean", "running_var")
        statistics = (self.weights[f"{layer}.normalization.{part}"] for part in parts)
        y = self.conv(x, f"{layer}.convolution", stride, groups)
        return self.op("BatchNormalization", y, *statistics, epsilon=1e-5)

    def classifier(self, x: str, layer: str) -> str:
        """A linear layer on each channel's mean."""
        features = self.op("Flatten", self.op("GlobalAveragePool", x))
        return self.op("Gemm", features, *self.weight_and_bias(layer), transB=1)

    def linear(self, x: str, layer: str) -> str:
        weight, *bias = self.weight_and_bias(layer)
        y = self.op("MatMul", x, weight.T)
        return self.op("Add", *bias, y) if bias else y

    def layer_norm(self, x: str, layer: str) -> str:
        return self.op("LayerNormalization", x, *self.weight_and_bias(layer), axis=-1, epsilon=1e-5)

    def gelu(self, x: str) -> str:
        twice_normal = self.op("Add", self.op("Erf", self.op("Div", x, math.sqrt(2))), 1.0)
        return self.op("Mul", self.op("Mul", x, twice_normal), 0.5)

    def write(self, output: str, path: pathlib.Path) -> None:
        """The file has the shape of every value. It gets its name only once it is whole."""
        result = helper.make_tensor_value_info(output, onnx.TensorProto.FLOAT, None)
        graph = helper.make_graph(self.nodes, path.stem, [self.input], [result], self.constants)
        model = helper.make_model_gen_version(graph, opset_imports=[helper.make_opsetid("", OPSET)])
        model = onnx.shape_inference.infer_shapes(model, check_type=True, strict_mode=True)
        partial = path.with_suffix(".partial")
        partial.write_bytes(model.SerializeToString())
        partial.replace(path)


def operations(path: pathlib.Path, batch: int = 1) -> int:
    """Two for each multiply-add of the products and convolutions in a file that has all shapes."""
    graph = onnx.load(path, load_external_data=False).graph

    def size(dim: onnx.TensorShapeProto.Dimension) -> int:
        factors = dim.dim_param.split("*")
        return dim.dim_value or math.prod(int(it) if it.isdigit() else batch for it in factors)

    shapes = {constant.name: list(constant.dims) for constant in graph.initializer}
    for value in (*graph.input, *graph.value_info, *graph.output):
        shapes[value.name] = [size(dim) for dim in value.type.tensor_type.shape.dim]
    total = 0
    for node in graph.node:
        if node.op_type in ("Conv", "Gemm", "MatMul"):
            left, right = (shapes[name] for name in node.input[:2])
            terms = math.prod(right[1:]) if node.op_type == "Conv" else left[-1]
            total += 2 * terms * math.prod(shapes[node.output[0]])
        elif node.op_type == "ConvTranspose":
            left, right = (shapes[name] for name in node.input[:2])
            total += 2 * math.prod(left) * math.prod(right[1:])
        elif node.op_type in ("GRU", "LSTM"):
            steps, *matrices = (shapes[name] for name in node.input[:3])
            total += 2 * math.prod(steps[:2]) * sum(map(math.prod, matrices))
    return total
