"""Drawing a graph's nodes. Each kind takes a value, and appends one node or a few in a row."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from onnx import helper
from random_graph import ORT_ERRORS, Graph, Unsuitable, Value, require

FLOATS = [np.float32] * 5 + [np.float16] * 3 + [np.float64]
INTEGERS = [np.int32, np.int64, np.int64, np.int8, np.uint8, np.int16, np.uint32, np.uint64]
SIZES = [1, 1, 2, 3, 3, 4, 5, 6, 7, 9, 11, 13, 16, 17, 31, 33, 47]
NUMBERS = [0, 1, -1, 2, 0.5, 3, 7, 10, 47, 49, 255, -3, 0.1, 0.7, 1e-3, 1e4, 6e4, 12582912]
EXTREMES = [1e22, 1e-22, -1e30, 1e-30, 3e38, 1e10, 2.0**100, np.inf]

Kind = Callable[["Draw", Value], object]
KINDS: list[Kind] = []


def kind(weight: int) -> Callable[[Kind], Kind]:
    def register(function: Kind) -> Kind:
        KINDS.extend([function] * weight)
        return function

    return register


class Draw(Graph):
    def pick(self, options: Sequence | str) -> Any:  # noqa: ANN401
        options = options.split() if isinstance(options, str) else options
        return options[self.random.integers(len(options))]

    def below(self, end: int, start: int = 0) -> int:
        return int(self.random.integers(start, end))

    def chance(self, share: float = 0.5) -> bool:
        return bool(self.random.random() < share)

    def axis(self, x: Value) -> int:
        require(x.shape)
        return self.below(len(x.shape), -len(x.shape))

    def ints(self, values: object) -> Value:
        return self.given(values, np.int64)

    def numbers(self, dtype: np.dtype, shape: Sequence[int]) -> np.ndarray:
        if dtype.kind == "b":
            return np.asarray(self.random.random(shape) < 0.5)
        if dtype.kind != "f":
            info, most = np.iinfo(dtype), self.pick([3, 10, 100, 1 << 64])
            low, high = max(info.min, -most), min(info.max, most)
            return np.asarray(self.random.integers(low, high, shape, dtype, endpoint=True))
        if self.chance(0.3):
            return np.asarray(self.random.integers(-20, 50, shape) * self.pick([1, 7, 47]), dtype)
        scale = self.pick([1, 1, 1, 0.01, 30, 300] + [1e-20, 1e20] * (dtype != np.float16))
        return np.asarray(self.random.standard_normal(shape) * scale, dtype)

    def weight(self, x: Value, *shape: int) -> Value:
        scale = self.pick([0.3, 1, 20])
        values = self.random.standard_normal(shape) * scale
        values = np.round(values) if self.chance(0.2) or not x.is_float else values
        return self.given(values.astype(x.dtype), is_input=self.chance(0.1))

    def fresh(self, rank: int | None = None, dtype: object = None) -> Value:
        dtype = dtype or self.pick(FLOATS if self.chance(0.75) else INTEGERS)
        shape = [self.pick(SIZES) for _ in range(self.below(5) if rank is None else rank)]
        while np.prod(shape) > 3000:
            shape[int(np.argmax(shape))] //= 2
        return self.given(self.numbers(np.dtype(dtype), shape), is_input=True)

    def constant(self, x: Value) -> Value:
        number = self.pick(EXTREMES if x.is_float and self.chance(0.25) else NUMBERS)
        return self.given(np.asarray(number if x.is_float else int(number)).astype(x.dtype))

    def partner(self, x: Value, dtype: object = None) -> Value:
        """Something that broadcasts against `x`."""
        dtype = np.dtype(dtype or x.dtype)
        alike = [it for it in self.computed if (it.dtype, it.shape) == (dtype, x.shape)]
        if dtype == x.dtype and self.chance(0.45):
            return self.constant(x)
        if alike and self.chance():
            return self.pick(alike)
        shape = [self.pick([1, size, size]) for size in x.shape[self.below(len(x.shape) + 1) :]]
        return self.given(self.numbers(dtype, shape), is_input=self.chance())

    def floats(self, x: Value, *ranks: int) -> Value:
        """`x` if it has ordinary floats and one of these ranks, and else a new input that does."""
        for _ in range(20):
            is_ordinary = x.is_float and x.is_within(1e5) and not x.is_within(1e-5)
            if is_ordinary and (not ranks or len(x.shape) in ranks):
                return x
            x = self.fresh(self.pick(ranks) if ranks else None, self.pick(FLOATS))
        raise Unsuitable


def largest(*values: Value) -> float:
    return float(np.prod([np.abs(it.array.astype(np.float64)).max() for it in values]))


def is_ordered(*values: Value) -> bool:
    """Whether a comparison or a rounding of them has one right result."""
    return all(it.is_exact and (it.array == it.array).all() for it in values)


@kind(24)
def arithmetic(g: Draw, x: Value, operator: str = "", other: Value | None = None) -> Value:
    operator, other = operator or g.pick("Add Sub Mul Mul Div Div"), other or g.partner(x)
    a, b = (x, other) if g.chance(0.8) else (other, x)
    if operator == "Div":
        # The sign of a computed zero is not promised, and the least integer over -1 traps.
        require((b.array != 0).all() or b.is_float and b not in g.computed)
        require(b.dtype.kind != "i" or (b.array != -1).all())
    return g.add(operator, a, b)


@kind(6)
def constants_in_a_row(g: Draw, x: Value) -> None:
    operators = g.pick(["Add Sub", "Mul Div", "Mul", "Div"])
    for _ in range(g.below(4, 2)):
        x = arithmetic(g, x, g.pick(operators), g.constant(x))
    if g.chance():
        step(g, x)


@kind(5)
def step(g: Draw, x: Value) -> None:
    require(x.is_float and is_ordered(x))
    g.add(g.pick("Floor Floor Ceil Round Sign"), x)


@kind(4)
def exact_function(g: Draw, x: Value) -> None:
    operator = g.pick("Abs Neg Identity Reciprocal Sqrt IsNaN IsInf Sign BitwiseNot")
    require(operator != "Reciprocal" or (x.array != 0).all())
    require(operator != "Sign" or is_ordered(x))
    # ONNX Runtime's roots of floats are not always the nearest.
    g.add(operator, x, floor=0 if operator == "Sqrt" else None)


@kind(5)
def function(g: Draw, x: Value) -> None:
    operator = g.pick("Exp Exp Log Log Sin Cos Tan Atan Asin Acos Sinh Cosh Asinh Acosh Atanh")
    require(x.is_float and (operator in ("Exp", "Log") or x.is_within(1e3)))
    g.add(operator, x, floor=0 if operator == "Exp" else 1)


@kind(2)
def cancelling(g: Draw, x: Value) -> None:
    """What cancels among real numbers, but overflows first."""
    require(x.is_float and x.is_within(1e30))
    if g.chance(0.3):
        g.add("Sqrt", g.add("Mul", x, x), floor=0)
    elif g.chance():
        g.add("Log", g.add("Exp", g.add("Abs", x), floor=0), floor=1)
    else:
        mask = g.add("Cast", g.partner(x, bool), to=helper.np_dtype_to_tensor_dtype(x.dtype))
        g.add("Mul", g.add("Mul", x, g.constant(x)), mask)


@kind(6)
def activation(g: Draw, x: Value) -> None:
    x = g.floats(x)
    if g.chance(0.3):
        g.add("Relu", x)
        return
    plain = "Sigmoid Tanh Erf Softplus Softsign HardSwish Mish Gelu Selu ms.FastGelu ms.QuickGelu"
    if g.chance():
        g.add(g.pick(plain), x, floor=1)
    elif g.chance(0.8):
        operator = g.pick("LeakyRelu Elu Celu HardSigmoid")
        g.add(operator, x, floor=1, alpha=g.pick([0.01, 0.2, 1.0, 3.0]))
    else:
        g.add("PRelu", x, g.weight(x, *x.shape[-1:]), floor=0)


@kind(2)
def power(g: Draw, x: Value) -> None:
    exponent = g.pick([0, 1, 2, 2, 3, 4, 0.5, -1, -0.5, -2, 1.5] if x.is_float else [0, 1, 2, 3, 5])
    require(x.is_within(1e30 if x.is_float else 50) and (exponent >= 0 or (x.array != 0).all()))
    is_whole = exponent == int(exponent) and g.chance(0.3)
    g.add("Pow", x, g.given(exponent, np.int64 if is_whole else x.dtype), floor=0, settings=1)


@kind(3)
def extremes(g: Draw, x: Value) -> None:
    others = [g.partner(x) for _ in range(g.below(3, 1))]
    require(all((it.array == it.array).all() for it in (x, *others)))
    if g.chance(0.3):
        g.add("Clip", x, *(g.constant(x) if g.chance(0.8) else None for _ in range(2)))
    elif g.chance(0.3):
        require(all(it.is_within(1e30) for it in (x, *others)))
        g.add(g.pick("Sum Mean"), x, *others, floor=0)
    else:
        g.add(g.pick("Max Min"), x, *others)


@kind(4)
def comparison(g: Draw, x: Value) -> None:
    other = g.partner(x)
    require(x.is_exact and other.is_exact)
    holds = g.add(g.pick("Equal Less LessOrEqual Greater GreaterOrEqual"), x, other)
    if g.chance(0.3):
        holds = g.add(g.pick("And Or Xor"), holds, g.partner(holds))
    if g.chance(0.7):
        g.add("Where", holds, g.partner(x), x)


@kind(3)
def integers(g: Draw, x: Value) -> None:
    other, operator = g.partner(x), g.pick("Mod Mod Mod BitwiseAnd BitwiseOr BitwiseXor BitShift")
    require(is_ordered(x, other))
    if operator == "Mod":
        require(((other.array != 0) & (other.array != -1)).all())
        is_c = x.is_float or g.chance()
        # ONNX Runtime takes C's remainder of integers in f64.
        require(not is_c or x.is_within(2**53) and other.is_within(2**53))
        g.add("Mod", x, other, fmod=int(is_c))
    elif operator == "BitShift":
        g.add(operator, x, g.given(g.below(8), x.dtype), direction=g.pick("LEFT RIGHT"))
    else:
        g.add(operator, x, other)


@kind(6)
def cast(g: Draw, x: Value) -> None:
    to = np.dtype(g.pick([*FLOATS, *INTEGERS, bool]))
    if x.is_float and to.kind != "f":
        require(is_ordered(x))
        if to.kind != "b":
            require(x.is_within(np.iinfo(to).max / 2) and (to.kind == "i" or (x.array >= 0).all()))
    # ONNX Runtime drops a cast to f16 before a node that it widens, and may round twice on the way.
    require(to != np.float16 or x.is_within(6e4) and x.dtype != np.float64)
    y = g.add("Cast", x, to=helper.np_dtype_to_tensor_dtype(to))
    if to == np.float16 and x.dtype != to:
        y.runs[1] = x.runs[1].astype(np.float32)


@kind(7)
def reduction(g: Draw, x: Value) -> None:
    names = "Sum Sum Mean Mean Max Min L1 L2 SumSquare LogSumExp LogSum Prod"
    operator = g.pick(names)
    require(x.shape and x.is_within(1e15 if x.is_float else 100))
    require(x.is_float or operator not in ("LogSumExp", "LogSum", "Prod"))
    require(not x.is_float or not x.is_within(1e-15))
    axes = sorted({g.axis(x) % len(x.shape) for _ in range(g.below(3, 1))})
    if operator == "Prod":
        require(np.abs(np.log(np.abs(x.array) + 1e-30)).sum(tuple(axes)).max() < 80)
    floor = None if operator in ("Max", "Min") else int(operator.startswith("Log"))
    g.add(f"Reduce{operator}", x, g.ints(axes), floor=floor, keepdims=g.below(2))


@kind(3)
def ranking(g: Draw, x: Value) -> None:
    axis = g.axis(x)
    require(is_ordered(x) and not np.signbit(x.array[x.array == 0]).any())
    if g.chance():
        last = g.below(2)
        g.add(g.pick("ArgMax ArgMin"), x, axis=axis, keepdims=g.below(2), select_last_index=last)
    elif g.chance(0.8):
        k = g.ints([g.below(x.shape[axis] + 1, 1)])
        g.add("TopK", x, k, outputs=2, axis=axis, largest=g.below(2))
    else:
        require(x.is_within(1e30))
        g.add("Hardmax", x, axis=axis)


@kind(1)
def running(g: Draw, x: Value) -> None:
    require(x.is_within(1e15))
    axis = g.ints(g.axis(x))
    g.add("CumSum", x, axis, floor=0, exclusive=g.below(2), reverse=g.below(2))


@kind(8)
def layout(g: Draw, x: Value) -> None:
    rank, axis = len(x.shape), g.axis(x)
    size = x.shape[axis]
    match g.pick("Transpose Reshape Flatten Unsqueeze Expand Tile Concat Split Slice Pad Trilu"):
        case "Transpose":
            g.add("Transpose", x, perm=g.random.permutation(rank).tolist())
        case "Reshape":
            g.add("Reshape", x, g.ints(g.pick([[-1], [0, -1], [-1, 1, size], x.shape[::-1]])))
        case "Flatten":
            g.add("Flatten", x, axis=axis)
        case "Unsqueeze":
            g.add("Unsqueeze", x, g.ints([axis]))
        case "Expand":
            g.add("Expand", x, g.ints([2, *(3 if it == 1 else 1 for it in x.shape)]))
        case "Tile":
            g.add("Tile", x, g.ints([g.pick([1, 1, 2, 3]) for _ in x.shape]))
        case "Concat":
            other = g.given(g.numbers(x.dtype, x.shape)) if g.chance() else x
            g.add("Concat", x, other, axis=axis)
        case "Split":
            g.add("Split", x, outputs=2, axis=axis, num_outputs=2)
        case "Slice":
            start, end = (g.below(size + 3, -size - 2) for _ in range(2))
            stride = g.pick([1, 1, 2, 3, -1, -2])
            g.add("Slice", x, *(g.ints([it]) for it in (start, end, axis, stride)))
        case "Pad":
            mode = g.pick("constant reflect edge wrap")
            pads = [g.below(min(size, 4), -1 if mode == "constant" else 0) for _ in range(2)]
            g.add("Pad", x, g.ints(pads), g.constant(x), g.ints([axis]), mode=mode)
        case "Trilu":
            g.add("Trilu", x, g.ints(g.below(4, -3)), upper=g.below(2))


@kind(3)
def indexing(g: Draw, x: Value) -> None:
    axis = g.axis(x)
    size, shape = x.shape[axis], list(x.shape)

    def indices(values: np.ndarray) -> Value:
        return g.given(values, g.pick([np.int32, np.int64]), is_input=g.chance())

    match g.pick("Gather Gather GatherElements GatherND ScatterElements"):
        case "Gather":
            places = g.random.integers(-size, size, g.pick([[], [1], [5], [2, 3]]))
            g.add("Gather", x, indices(places), axis=axis)
        case "GatherElements":
            shape[axis] = g.below(6, 1)
            g.add("GatherElements", x, indices(g.random.integers(-size, size, shape)), axis=axis)
        case "GatherND":
            places = [g.random.integers(-it, it, 4) for it in shape[: g.below(len(shape) + 1, 1)]]
            g.add("GatherND", x, g.given(np.stack(places, -1), is_input=g.chance()))
        case "ScatterElements":
            require(x.is_within(1e30))
            places = np.argsort(g.random.random(shape), axis).take(range(size // 2 + 1), axis)
            updates = g.given(g.numbers(x.dtype, places.shape))
            how = g.pick("none add mul max min")
            g.add("ScatterElements", x, indices(places), updates, axis=axis, reduction=how)


def after_a_layer(g: Draw, y: Value) -> None:
    """What kernels fuse."""
    while g.chance(0.6):
        g.pick([activation, arithmetic, constants_in_a_row])(g, y)
        y = g.computed[-1]


@kind(5)
def product(g: Draw, x: Value) -> None:
    if x.is_float or g.chance():
        x = g.floats(x, 1, 2, 2, 3, 4)
    require(x.shape and x.is_within(1e5))
    depth, rows = x.shape[-1], g.pick(SIZES)
    if len(x.shape) == 2 and x.is_float and g.chance(0.7):
        turned = g.below(2)
        w = g.weight(x, *((rows, depth) if turned else (depth, rows)))
        bias = g.weight(x, *g.pick([[], [rows], [x.shape[0], 1]])) if g.chance() else None
        factors = {name: g.pick([1.0, 1.0, 0.5, 1e-3, -3.0]) for name in ("alpha", "beta")}
        y = g.add("Gemm", x, w, bias, floor=0, transB=turned, **factors)
    elif g.chance(0.2):
        y = g.add("Einsum", x, g.weight(x, rows, depth), floor=0, equation="...i,ji->...j")
    else:
        batch = x.shape[g.below(len(x.shape)) : -2]
        y = g.add("MatMul", x, g.weight(x, *batch, depth, rows), floor=0)
    after_a_layer(g, y)


def windows(g: Draw, x: Value, dilates: bool = True) -> dict:
    kernel = [g.below(min(size, 4) + 1, 1) for size in x.shape[2:]]
    options = {"kernel_shape": kernel, "strides": [g.pick([1, 1, 2, 3]) for _ in kernel]}
    if g.chance(0.2):
        # ONNX Runtime pads by less than nothing where a stride is longer than its window.
        options["strides"] = [min(*it) for it in zip(kernel, options["strides"], strict=True)]
        return options | {"auto_pad": g.pick("SAME_UPPER SAME_LOWER VALID")}
    options["pads"] = [g.below(size) for size in kernel * 2]
    if dilates and g.chance(0.3):
        options["dilations"] = [
            g.below(3, 1) if size >= 2 * taps else 1
            for size, taps in zip(x.shape[2:], kernel, strict=True)
        ]
    return options


@kind(5)
def convolution(g: Draw, x: Value) -> None:
    x = g.floats(x, 3, 4, 4, 4, 5)
    options, channels = windows(g, x), x.shape[1]
    groups = g.pick([it for it in (1, 1, 2, 3, channels) if channels % it == 0])
    each, taps = g.pick([1, 2, 5, 17]), options["kernel_shape"]
    is_plain = g.chance(0.75)
    shape = (groups * each, channels // groups) if is_plain else (channels, each)
    w, bias = g.weight(x, *shape, *taps), g.weight(x, groups * each) if g.chance() else None
    operator = "Conv" if is_plain else "ConvTranspose"
    y = g.add(operator, x, w, bias, floor=largest(x, w), group=groups, **options)
    after_a_layer(g, batch_norm(g, y) if g.chance(0.3) else y)


@kind(1)
def batch_norm(g: Draw, x: Value) -> Value:
    x = g.floats(x, 2, 3, 4, 5)
    scale, bias, mean = (g.weight(x, x.shape[1]) for _ in range(3))
    variance = g.given(g.random.uniform(0.1, 4, x.shape[1]), x.dtype)
    return g.add("BatchNormalization", x, scale, bias, mean, variance, floor=0)


@kind(4)
def pooling(g: Draw, x: Value) -> None:
    x = g.floats(x, 3, 4, 4, 5)
    options = windows(g, x)
    options["ceil_mode"] = int("pads" in options and g.chance(0.4))
    match g.pick("Max Max Average Average Lp Global"):
        case "Max":
            g.add("MaxPool", x, **options)
        case "Average":
            g.add("AveragePool", x, floor=0, count_include_pad=g.below(2), **options)
        case "Lp":
            g.add("LpPool", x, floor=0, p=g.below(4, 1), **options)
        case "Global":
            g.add(g.pick("GlobalAveragePool GlobalMaxPool"), x, floor=0)


@kind(5)
def norm(g: Draw, x: Value) -> None:
    x = g.floats(x, 1, 2, 3, 3, 4)
    axis, last = g.axis(x), x.shape[-1]
    match g.pick("Softmax LogSoftmax Layer RMS Instance Lp Spelled Spelled"):
        case "Softmax" | "LogSoftmax" as operator:
            g.add(operator, x, floor=1, axis=axis)
        case "Layer":
            scale, bias = (g.weight(x, *x.shape[axis:]) for _ in range(2))
            require(x.array.reshape(-1, scale.array.size).std(-1).min() > largest(x) / 30)
            g.add("LayerNormalization", x, scale, bias, floor=largest(scale), axis=axis)
        case "RMS":
            g.add("SimplifiedLayerNormalization", x, g.weight(x, last), floor=0, epsilon=1e-6)
        case "Instance":
            require(len(x.shape) > 2)
            scale, bias = (g.weight(x, x.shape[1]) for _ in range(2))
            require(x.array.reshape(*x.shape[:2], -1).std(-1).min() > largest(x) / 30)
            g.add("InstanceNormalization", x, scale, bias, floor=largest(scale))
        case "Lp":
            g.add("LpNormalization", x, floor=0, axis=axis, p=g.below(3, 1))
        case "Spelled":
            if g.chance():
                x = g.add("Sub", x, g.add("ReduceMean", x, g.ints([-1]), floor=0))
            squares = g.add("Pow", x, g.given(2, x.dtype), floor=0, settings=1)
            variance = g.add("ReduceMean", squares, g.ints([-1]), floor=0)
            root = g.add("Sqrt", g.add("Add", variance, g.given(1e-5, x.dtype)), floor=0)
            g.add("Mul", g.add("Div", x, root), g.weight(x, last))


@kind(6)
def resize(g: Draw, x: Value) -> None:
    mode = g.pick("nearest nearest linear cubic")
    if mode != "nearest" or len(x.shape) < 2:
        x = g.floats(x, 4) if mode == "cubic" else g.floats(x, 2, 4, 4, 5)
    kept = 2 if len(x.shape) > 2 else 0
    transforms = "half_pixel pytorch_half_pixel align_corners asymmetric half_pixel_symmetric"
    options = {"mode": mode, "coordinate_transformation_mode": g.pick(transforms)}
    if mode == "nearest":
        options["nearest_mode"] = g.pick("round_prefer_floor round_prefer_ceil floor ceil")
    else:
        options["antialias"] = int(g.chance(0.3))
    if mode == "cubic":
        options |= {"cubic_coeff_a": g.pick([-0.75, -0.5]), "exclude_outside": g.below(2)}
    scales = sizes = None
    if g.chance():
        factors = [g.pick([0.3, 0.5, 0.6, 0.7, 1, 1.1, 1.5, 2, 2.5, 3]) for _ in x.shape[kept:]]
        scales = g.given([1] * kept + factors, np.float32)
    else:
        sizes = g.ints([g.below(3 * size + 1, 1) for size in x.shape[kept:]])
        policy = g.pick("stretch stretch stretch not_larger not_smaller")
        options |= {"axes": list(range(kept, len(x.shape))), "keep_aspect_ratio_policy": policy}
    floor = None if mode == "nearest" else largest(x)
    g.add("Resize", x, None, scales, sizes, floor=floor, settings=1, **options)


@kind(1)
def sampling(g: Draw, x: Value) -> None:
    x = g.floats(x, 4)
    grid = g.given(g.random.uniform(-1.3, 1.3, (x.shape[0], 3, 5, 2)), x.dtype)
    modes = ["linear", "cubic"] if g.version > 19 else ["bilinear", "bicubic"]
    options = {"mode": g.pick(modes), "padding_mode": g.pick("zeros border reflection")}
    g.add("GridSample", x, grid, floor=largest(x), align_corners=g.below(2), **options)


@kind(3)
def attention(g: Draw, x: Value) -> None:
    x = g.floats(x, 3)
    require(x.is_within(10) and x.dtype != np.float64)
    (batch, count, width), span = x.shape, g.pick([x.shape[1], 1, 5, 9])
    heads = g.pick([it for it in (1, 2, 3) if width % it == 0])

    def normal(*shape: int) -> Value:
        return g.given(g.random.standard_normal(shape), x.dtype, is_input=True)

    keys, values = normal(batch, span, width), normal(batch, span, width)
    earlier = g.pick([0, 0, 3])
    past = [normal(batch, heads, earlier, width // heads) if earlier else None for _ in range(2)]
    bias = normal(batch, heads, count, earlier + span) if g.chance(0.3) else None
    # With a cache of f16, the softmax's result may be rounded to that too.
    floor = 100 if earlier and x.dtype == np.float16 else 1
    options = {"floor": floor, "outputs": 3 if earlier else 1}
    if g.version >= 23 and g.chance():
        options |= {"q_num_heads": heads, "kv_num_heads": heads, "is_causal": g.below(2)}
        g.add("Attention", x, keys, values, bias, *past, **options)
    else:
        visible = g.random.random((batch, earlier + span)) < 0.7
        visible[:, 0] = True
        mask = g.given(visible, np.int32, is_input=True) if g.chance(0.3) else None
        options |= {"num_heads": heads, "unidirectional": g.below(2)}
        g.add("ms.MultiHeadAttention", x, keys, values, None, mask, bias, *past, **options)


@kind(2)
def quantization(g: Draw, x: Value) -> None:
    require(x.dtype == np.float32 and is_ordered(x) and x.is_within(1e6))
    byte = g.pick([np.int8, np.uint8])
    scale, zero = g.given(g.pick([0.1, 0.02, 2, 14, 94]), np.float32), g.given(g.below(9), byte)
    codes = g.add("QuantizeLinear", x, scale, zero)
    if x.shape and g.chance():
        # Of 7 bits, since ONNX Runtime's sums saturate on some processors.
        w = g.given(g.random.integers(-63, 64, (x.shape[-1], g.pick(SIZES))), np.int8)
        g.add("MatMulInteger", codes, w, zero)
    else:
        g.add("DequantizeLinear", codes, scale, zero)


@kind(1)
def recurrent(g: Draw, x: Value) -> None:
    x = g.floats(x, 3)
    require(x.is_within(10))
    operator, gates = g.pick([("RNN", 1), ("GRU", 3), ("LSTM", 4)])
    direction, size = g.pick("forward reverse bidirectional"), g.pick([1, 3, 17])
    rows = (1 + (direction == "bidirectional"), gates * size)
    shapes = [(*rows, x.shape[2]), (*rows, size), (rows[0], 2 * rows[1])]
    weights = [g.given(g.random.standard_normal(it) / 4, x.dtype) for it in shapes]
    lengths = g.given(g.random.integers(1, x.shape[0] + 1, x.shape[1]), np.int32, is_input=True)
    options = {"outputs": 2, "direction": direction, "hidden_size": size}
    g.add(operator, x, *weights, lengths if g.chance() else None, floor=1, **options)


@kind(2)
def image(g: Draw, x: Value) -> None:
    x = g.floats(x, 4)
    match g.pick("LRN DepthToSpace SpaceToDepth RoiAlign"):
        case "LRN":
            alpha = g.pick([1e-4, 0.5])
            # ONNX Runtime keeps a running sum of the squares, in which small ones are lost.
            require(alpha * largest(x, x) <= 20)
            g.add("LRN", x, floor=0, size=g.pick([1, 3, 5]), alpha=alpha)
        case "DepthToSpace":
            x = g.add("Tile", x, g.ints([1, 4, 1, 1]))
            g.add("DepthToSpace", x, blocksize=2, mode=g.pick("DCR CRD"))
        case "SpaceToDepth":
            g.add("SpaceToDepth", g.add("Tile", x, g.ints([1, 1, 3, 3])), blocksize=3)
        case "RoiAlign":
            corners = np.sort(g.random.random((3, 2, 2)), 1) * x.shape[:1:-1]
            boxes = g.given(corners.reshape(3, 4), x.dtype)
            images = g.ints(g.random.integers(0, x.shape[0], 3))
            options = {"output_height": 2, "output_width": 3, "sampling_ratio": g.below(3)}
            g.add("RoiAlign", x, boxes, images, floor=largest(x), **options)


def drawn(seed: int) -> tuple:
    """What `Graph.finish` gives. ONNX Runtime refuses a few graphs as a whole."""
    for attempt in range(9):
        with contextlib.suppress(*ORT_ERRORS):
            return grown(Draw([seed, attempt])).finish()
    raise Unsuitable(seed)


def grown(g: Draw) -> Draw:
    count, x = g.below(16, 6), g.fresh()
    while len(g.nodes) < count:
        before = len(g.nodes)
        with contextlib.suppress(Unsuitable):
            g.pick(KINDS)(g, x)
        if len(g.nodes) > before:
            x = g.computed[-1] if g.chance(0.75) else g.pick(g.computed)
        elif g.chance(0.15):
            x = g.fresh()
    return g
