"""Small models for what the standard's node tests leave out, and for ONNX Runtime's operators."""

import numpy as np
import onnx
from onnx import helper, numpy_helper, parser

CASES: dict[str, tuple[onnx.ModelProto, dict[str, np.ndarray]]] = {}
RANDOM = np.random.default_rng(0)


class Stored:
    """An input that is an initializer."""

    def __init__(self, array: np.ndarray) -> None:
        self.array = array


def f32(*shape: int) -> np.ndarray:
    return RANDOM.standard_normal(shape).astype(np.float32)


def ints(dtype: type, low: int, high: int, *shape: int) -> np.ndarray:
    return RANDOM.integers(low, high, shape).astype(dtype)


def weight(*shape: int) -> Stored:
    return Stored(f32(*shape) / 3)


def fixed(values: object, dtype: type = np.int64) -> Stored:
    return Stored(np.array(values, dtype))


def add(name: str, model: onnx.ModelProto, inputs: dict[str, np.ndarray]) -> None:
    model.ir_version = 10
    CASES[f"{len(CASES):03}_{name}"] = model, inputs


def node(
    operator: str, *inputs: object, outputs: str = "y", version: int = 21, **rest: object
) -> None:
    """One node. `ms.` is com.microsoft; None is an input left out, and `_` an output."""
    domain, _, operator = operator.rpartition(".")
    names = ["" if value is None else f"x{at}" for at, value in enumerate(inputs)]
    given = dict(zip(names, inputs, strict=True))
    fed = {name: np.asarray(it) for name, it in given.items() if name and type(it) is not Stored}
    made = [name.strip("_") for name in outputs.split()]
    graph = helper.make_graph(
        [helper.make_node(operator, names, made, domain=domain and "com.microsoft", **rest)],
        operator,
        [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(it.dtype), it.shape)
            for name, it in fed.items()
        ],
        [helper.make_empty_tensor_value_info(name) for name in made if name],
        [
            numpy_helper.from_array(it.array, name)
            for name, it in given.items()
            if type(it) is Stored
        ],
    )
    opsets = [helper.make_opsetid("", version), helper.make_opsetid("com.microsoft", 1)]
    add(operator, helper.make_model(graph, opset_imports=opsets), fed)


def text(name: str, source: str, opset: int = 18, **inputs: object) -> None:
    model = parser.parse_model(f'<opset_import: ["": {opset}, "local": 1]> {source}')
    add(name, model, {name: np.asarray(value) for name, value in inputs.items()})


def older_opsets() -> None:
    x = f32(2, 3, 4, 5)
    for operator in ("Softmax", "LogSoftmax", "Hardmax"):
        node(operator, x, axis=2, version=9)
    node("Slice", x, starts=[1, -3], ends=[9, -1], axes=[1, 3], version=9)
    node("Pad", x, pads=[0, 0, 1, -1, 0, 1, 2, 2], value=2.5, version=9)
    node("Clip", x, min=-0.5, version=9)
    node("Split", x, outputs="a b", split=[1, 3], axis=2, version=9)
    node("TopK", x, outputs="a b", k=2, axis=1, version=9)
    node("Unsqueeze", x, axes=[5, 0], version=9)
    node("ReduceSum", x, axes=[-1, 1], keepdims=0, version=11)
    node("Upsample", x, scales=[1.0, 1.0, 2.0, 1.5], version=7)
    node("Upsample", x, fixed([1, 1, 2, 3], np.float32), mode="linear", version=9)
    node("Resize", x, fixed([1, 1, 0.6, 2.5], np.float32), version=10)
    statistics = [weight(3, 4, 5) for _ in range(3)] + [Stored(np.abs(f32(3, 4, 5)))]
    node("BatchNormalization", x, *statistics, spatial=0, version=7)


def standard() -> None:
    x = f32(2, 4, 7, 9)
    for mode in ("nearest", "linear", "cubic"):
        for transform in ("pytorch_half_pixel", "align_corners", "asymmetric"):
            sizes = fixed([2, 4, 12, 5])
            node(
                "Resize", x, None, None, sizes, mode=mode, coordinate_transformation_mode=transform
            )
    node("Resize", f32(1, 1, 10, 3), None, fixed([1, 1, 0.7, 2], np.float32))
    node("Slice", x, fixed([-1, 20]), fixed([-100, 2]), fixed([2, 3]), fixed([-2, -3]))
    node("Pad", x, fixed([0, 0, 2, 1, 0, 0, 3, 0]), mode="reflect")
    node("GatherElements", x, ints(np.int64, -7, 7, 1, 2, 9, 4), axis=2)
    node(
        "ScatterElements",
        x,
        ints(np.int32, -7, 7, 1, 2, 3, 4),
        f32(1, 2, 3, 4),
        axis=2,
        reduction="add",
    )
    node("GlobalLpPool", x, p=3)
    node(
        "MaxPool",
        x,
        outputs="y at",
        kernel_shape=[3, 2],
        strides=[2, 2],
        pads=[1, 0, 1, 1],
        ceil_mode=1,
    )
    node("MaxPool", x, outputs="y at", kernel_shape=[2, 3], storage_order=1)
    node(
        "AveragePool",
        x,
        kernel_shape=[3, 3],
        strides=[2, 2],
        pads=[1, 1, 1, 1],
        ceil_mode=1,
        count_include_pad=1,
    )
    node("Conv", x, weight(6, 2, 3, 2), weight(6), group=2, strides=[2, 1], auto_pad="SAME_LOWER")
    node(
        "ConvTranspose",
        x,
        weight(4, 3, 3, 4),
        weight(6),
        group=2,
        strides=[2, 3],
        auto_pad="SAME_LOWER",
    )
    node("ConvTranspose", x, weight(4, 1, 3, 3), strides=[2, 2], output_shape=[12, 18])
    boxes = np.array([[0, 0.4, 1, 8, 5], [1, 2, 2, 3.5, 9], [1, -3, 5, 20, 6]], np.float32)
    node("MaxRoiPool", x, boxes, pooled_shape=[2, 3], spatial_scale=0.9)
    node("RoiAlign", x, boxes[:, 1:], np.array([0, 1, 1]), output_height=2, output_width=3)
    for padding in ("zeros", "border", "reflection"):
        node("GridSample", x, f32(2, 3, 5, 2) * 1.5, padding_mode=padding)
    node("Det", f32(3, 6, 6))
    node("CumSum", x, np.int32(-2), exclusive=1, reverse=1)
    node(
        "MatMulInteger",
        ints(np.uint8, 0, 256, 2, 5, 40),
        Stored(ints(np.int8, -64, 64, 40, 7)),
        np.uint8(131),
        Stored(ints(np.int8, -9, 9, 7)),
    )
    node("STFT", f32(2, 40), fixed(5), weight(16), fixed(16))


def recurrent() -> None:
    x, lengths = f32(5, 3, 4), np.array([5, 2, 3], np.int32)

    def weights(gates: int, directions: int) -> list[Stored]:
        rows = 6 * gates
        return [
            weight(directions, rows, 4),
            weight(directions, rows, 6),
            weight(directions, 2 * rows),
        ]

    both = {"hidden_size": 6, "direction": "bidirectional"}
    node(
        "LSTM",
        x,
        *weights(4, 2),
        lengths,
        f32(2, 3, 6),
        f32(2, 3, 6),
        weight(2, 18),
        outputs="y h c",
        **both,
    )
    node(
        "LSTM",
        x,
        *weights(4, 1),
        outputs="y h c",
        hidden_size=6,
        direction="reverse",
        clip=0.7,
        input_forget=1,
    )
    for after in (0, 1):
        node(
            "GRU",
            x,
            *weights(3, 2),
            lengths,
            f32(2, 3, 6),
            outputs="y h",
            linear_before_reset=after,
            **both,
        )
    node(
        "RNN",
        x,
        *weights(1, 2),
        outputs="y h",
        activations=["LeakyRelu", "HardSigmoid"],
        activation_alpha=[0.1, 0.3],
        activation_beta=[0.4, 0.4],
        **both,
    )


def control() -> None:
    x = f32(4, 3)
    for holds in (True, False):
        text(
            "If",
            """g (bool c, float[4,3] x) => (float[4,3] y) { y = If (c) <
                then_branch = a () => (float[4,3] p) <float[3] w = {1, 2, 3}> { p = Mul (x, w) },
                else_branch = b () => (float[4,3] q) { q = Neg (x) }> }""",
            c=holds,
            x=x,
        )
    text(
        "Loop_until",
        """g (int64 n, float[4,3] x) => (float[4,3] y) <bool yes = {1}, float top = {40}> {
            y = Loop (n, yes, x) <body = b (int64 i, bool c, float[4,3] v) => (bool d, float[4,3] w) {
                w = Add (v, v)  m = ReduceMax <keepdims = 0> (w)  d = Less (m, top) }> }""",
        n=50,
        x=x,
    )
    text(
        "Loop_stacking",
        """g (float[4,3] x) => (float[3] y, float[4,3] z) <int64 n = {4}, bool yes = {1}, float[3] s = {0, 0, 0}> {
            y, z = Loop (n, yes, s) <body = b (int64 i, bool c, float[3] v) => (bool d, float[3] w, float[3] o) {
                r = Gather (x, i)  w = Add (v, r)  o = Tanh (w)  d = Identity (c) }> }""",
        x=x,
    )
    text(
        "Loop_growing",
        """g (float[4,3] x) => (float[?,3] y) <int64 n = {3}, bool yes = {1}> {
            y = Loop (n, yes, x) <body = b (int64 i, bool c, float[?,3] v) => (bool d, float[?,3] w) {
                t = Sin (v)  w = Concat <axis = 0> (v, t)  d = Identity (c) }> }""",
        x=x,
    )
    text(
        "Loop_of_a_sequence",
        """g (float[4,3] x) => (float[3,4] y) <bool yes = {1}> {
            rows = SplitToSequence <keepdims = 0> (x)  n = SequenceLength (rows)  none = SequenceEmpty ()
            all = Loop (n, yes, none) <body = b (int64 i, bool c, seq(float[3]) s) => (bool d, seq(float[3]) t) {
                r = SequenceAt (rows, i)  e = Exp (r)  t = SequenceInsert (s, e)  d = Identity (c) }>
            y = ConcatFromSequence <axis = 1, new_axis = 1> (all) }""",
        x=x,
    )
    text(
        "Scan",
        """g (float[4] s, float[4,3] x) => (float[4] y, float[4,3] z) {
            y, z = Scan (s, x) <num_scan_inputs = 1, scan_input_axes = [1], scan_input_directions = [1],
                scan_output_axes = [-1], scan_output_directions = [1],
                body = b (float[4] v, float[4] r) => (float[4] w, float[4] o) { w = Sub (r, v)  o = Cos (w) }> }""",
        s=f32(4),
        x=x,
    )
    text(
        "functions",
        """g (float[4,3] x) => (float[4,3] y) { a = local.outer <slope = 0.3> (x)  y = local.inner (a) }
        <domain: "local", opset_import: ["": 18, "local": 1]>
        outer <slope> (x) => (y) { t = Sin (x)  y = local.inner <alpha: float = @slope> (t) }
        <domain: "local", opset_import: ["": 18]>
        inner <alpha: float = 0.7> (x) => (y) { y = LeakyRelu <alpha: float = @alpha> (x) }""",
        x=x,
    )
    text(
        "shape_arithmetic",
        """g (float[4,3] x) => (float[?,?] y) <int64[2] two = {2, -5}, int64[1,1] at = {1}, int64 zero = {0}> {
            s = Shape (x)  p = ReduceProd (s)  q = Mod (s, two)  t = CumSum (s, zero)  a = Abs (q)
            f = Cast <to = 1> (t)  r = Sqrt (f)  c = Ceil (r)  i = Cast <to = 7> (c)  u = ScatterND (i, at, p)
            m = Max (a, u)  y = Tile (x, m) }""",
        x=x,
    )


def fused() -> None:
    x, image = f32(2, 5, 16), f32(2, 4, 6, 6)
    for operator in ("Gelu", "FastGelu", "QuickGelu"):
        node(f"ms.{operator}", x)
    for operator in ("BiasGelu", "FastGelu"):
        node(f"ms.{operator}", x, weight(16))
    node("ms.FusedMatMul", f32(2, 3, 5), f32(2, 4, 3), transA=1, transB=1, alpha=0.5)
    node("ms.FusedMatMul", f32(5, 2, 3), f32(4, 2, 3), transB=1, transBatchA=1, transBatchB=1)
    node(
        "ms.FusedGemm",
        f32(3, 16),
        weight(7, 16),
        weight(7),
        transB=1,
        activation="LeakyRelu",
        activation_alpha=0.2,
    )
    filters = weight(4, 4, 3, 3), weight(4)
    node("ms.FusedConv", image, *filters, image, pads=[1] * 4, activation="Relu")
    node("ms.FusedConv", image, *filters, activation="Clip", activation_params=[-0.5, 1.0])
    node(
        "ms.SkipLayerNormalization",
        x,
        f32(5, 16),
        weight(16),
        weight(16),
        weight(16),
        outputs="y _ _ sum",
    )
    node(
        "ms.SkipSimplifiedLayerNormalization",
        x,
        x * x,
        weight(16),
        outputs="y _ _ sum",
        epsilon=0.1,
    )
    node("SimplifiedLayerNormalization", x, weight(16), epsilon=0.1)
    mask = (np.arange(5) < np.array([[5], [3]])).astype(np.int32)
    ids, tables = (
        [ints(np.int32, 0, top, 2, 5) for top in (9, 2, 7)],
        [weight(rows, 16) for rows in (9, 7, 2)],
    )
    for positions in (None, ids[2]):
        node(
            "ms.EmbedLayerNormalization",
            *ids[:2],
            *tables,
            weight(16),
            weight(16),
            mask,
            positions,
            outputs="y lengths sum",
        )


def attention() -> None:
    x, lengths = f32(2, 5, 16), np.array([5, 3], np.int32)
    projection, mask = (
        (weight(16, 48), weight(48)),
        (np.arange(5) < lengths[:, None]).astype(np.int32),
    )
    for given in (
        None,
        lengths,
        np.array([5, 4, 1, 2], np.int32),
        mask,
        ints(np.int32, 0, 2, 2, 5, 5) | np.eye(5, dtype=np.int32),
    ):
        node("ms.Attention", x, *projection, given, num_heads=2)
    node(
        "ms.Attention",
        x,
        *projection,
        None,
        f32(2, 2, 2, 3, 8),
        outputs="y present",
        num_heads=2,
        unidirectional=1,
    )
    node(
        "ms.Attention",
        x,
        weight(16, 28),
        weight(28),
        None,
        None,
        f32(1, 2, 5, 5),
        num_heads=2,
        qkv_hidden_sizes=[8, 8, 12],
        scale=0.3,
    )
    keys, values, past = f32(2, 5, 16), f32(2, 5, 16), (f32(2, 2, 3, 8), f32(2, 2, 3, 8))
    node("ms.MultiHeadAttention", x, keys, values, weight(48), mask, f32(2, 1, 5, 5), num_heads=2)
    node("ms.MultiHeadAttention", x, keys, values, num_heads=2, unidirectional=1)
    node("ms.MultiHeadAttention", x, *past, weight(48), num_heads=2)
    node(
        "ms.MultiHeadAttention",
        x[:, :1],
        keys[:, :1],
        values[:, :1],
        weight(48),
        None,
        None,
        *past,
        outputs="y k v",
        num_heads=2,
    )
    tables = weight(12, 8), weight(12, 8)
    node("ms.RotaryEmbedding", f32(2, 5, 32), np.array([3]), *tables)
    node(
        "ms.RotaryEmbedding",
        f32(2, 2, 5, 24),
        ints(np.int64, 0, 12, 2, 5),
        *tables,
        interleaved=1,
        rotary_embedding_dim=16,
        num_heads=2,
    )
    heads = {"outputs": "y k v", "num_heads": 4, "kv_num_heads": 2}
    node(
        "ms.GroupQueryAttention",
        f32(2, 5, 128),
        None,
        None,
        None,
        None,
        np.int32([4, 4]),
        np.int32(5),
        *tables,
        do_rotary=1,
        local_window_size=3,
        **heads,
    )
    step, cache = (
        (f32(2, 1, 64), f32(2, 1, 32), f32(2, 1, 32)),
        (f32(2, 2, 6, 16), f32(2, 2, 6, 16)),
    )
    node(
        "ms.GroupQueryAttention",
        *step,
        *cache,
        np.int32([6, 3]),
        np.int32(7),
        *tables,
        do_rotary=1,
        softcap=2.0,
        **heads,
    )


def quantized() -> None:
    def scaling(scale: float, zero: int = 128, dtype: type = np.uint8) -> list[Stored]:
        return [fixed(scale, np.float32), fixed(zero, dtype)]

    def codes(*shape: int) -> np.ndarray:
        return ints(np.uint8, 0, 256, *shape)

    # Without VNNI, ONNX Runtime saturates on larger weights.
    def matrix(*shape: int) -> Stored:
        return Stored(ints(np.int8, -64, 64, *shape))

    def scales(*shape: int) -> Stored:
        return Stored((0.002 + RANDOM.random(shape) / 100).astype(np.float32))

    x, image = f32(2, 5, 64), codes(2, 4, 6, 6)
    for bits, zero in (
        (4, None),
        (4, Stored(codes(9, 1))),
        (4, weight(9, 2)),
        (8, None),
        (2, None),
    ):
        node(
            "ms.MatMulNBits",
            x,
            Stored(codes(9, 2, 4 * bits)),
            scales(9, 2),
            zero,
            None,
            weight(9),
            K=64,
            N=9,
            bits=bits,
            block_size=32,
        )
    node(
        "ms.MatMulNBits",
        f32(3, 40),
        Stored(codes(9, 3, 8)),
        scales(27),
        Stored(codes(18)),
        K=40,
        N=9,
        bits=4,
        block_size=16,
    )
    for zero in (None, Stored(codes(9, 1))):
        node(
            "ms.GatherBlockQuantized",
            Stored(codes(9, 16)),
            ints(np.int64, -9, 9, 2, 3),
            scales(9, 2),
            zero,
            block_size=16,
        )
    node(
        "ms.DynamicQuantizeMatMul",
        x,
        matrix(64, 9),
        scales(9),
        Stored(ints(np.int8, -5, 5, 9)),
        weight(9),
    )
    node(
        "ms.MatMulIntegerToFloat",
        codes(2, 5, 64),
        matrix(64, 9),
        np.float32(0.01),
        scales(9),
        np.uint8(77),
        None,
        weight(9),
    )
    node(
        "ms.QAttention",
        codes(2, 5, 16),
        matrix(16, 48),
        weight(48),
        np.float32(0.01),
        scales(48),
        np.int32([5, 2]),
        np.uint8(120),
        num_heads=2,
    )
    gemm = (
        codes(3, 64),
        *scaling(0.02),
        matrix(9, 64),
        scales(9),
        Stored(np.zeros(9, np.int8)),
        Stored(ints(np.int32, -999, 999, 9)),
    )
    node("ms.QGemm", *gemm, transB=1)
    node("ms.QGemm", *gemm, *scaling(0.0713), transB=1)
    filters = matrix(6, 4, 3, 3), scales(6), Stored(np.zeros(6, np.int8))
    node(
        "QLinearConv",
        image,
        *scaling(0.02, 99),
        *filters,
        *scaling(0.0713),
        Stored(ints(np.int32, -999, 999, 6)),
        pads=[1] * 4,
    )
    a, b = (image, *scaling(0.0231)), (codes(2, 4, 6, 6), *scaling(0.0117, 90))
    for operator in ("QLinearAdd", "QLinearMul"):
        node(f"ms.{operator}", *a, *b, *scaling(0.0413))
    node("ms.QLinearWhere", f32(2, 4, 6, 6) > 0, *a, *b, *scaling(0.0413))
    node("ms.QLinearConcat", *scaling(0.0413), *a, *b, axis=1)
    node("ms.QLinearSigmoid", *a, *scaling(1 / 256, 0))
    node("ms.QLinearLeakyRelu", *a, *scaling(0.0173), alpha=0.1)
    node("ms.QLinearSoftmax", *a, *scaling(1 / 256, 0), axis=-1, opset=13)
    node("ms.QLinearGlobalAveragePool", *a, *scaling(0.00713), channels_last=1)
    node("ms.QLinearAveragePool", *a, *scaling(0.0173), kernel_shape=[2, 3])
    node("ms.QuantizeLinear", x, *scaling(0.0001, 30000, np.uint16))
    node("ms.DequantizeLinear", image, scales(4), Stored(codes(4)), axis=1)


for group in (older_opsets, standard, recurrent, control, fused, attention, quantized):
    group()
