"""Small models for what the standard's node tests leave out."""

import numpy as np
from builder import Stored, f32, fixed, ints, node, text, weight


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
    node("Compress", x, fixed([False, True, True], np.bool_), axis=-1)
    node("Compress", x, fixed([True, False, True], np.bool_))
    node("NonZero", Stored(ints(np.int32, 0, 2, 3, 4, 2)))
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
    for left, right in (((70,), (2, 70, 9)), ((2, 1, 3, 70), (4, 70, 9)), ((3, 70), (70,))):
        operands = ints(np.uint8, 0, 256, *left), ints(np.uint8, 0, 256, *right)
        node("MatMulInteger", *operands, np.uint8(3), np.uint8(250))
    # These sums are beyond what a float holds.
    for image, taps, group in (((1, 140, 4, 4), (4, 70, 3, 3), 2), ((1, 9, 510), (2, 9, 500), 1)):
        operands = ints(np.uint8, 200, 256, *image), Stored(ints(np.uint8, 0, 40, *taps))
        pads = [1] * (2 * len(image) - 4)
        node("ConvInteger", *operands, np.uint8(2), fixed(253, np.uint8), group=group, pads=pads)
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
                then_branch = a () => (float[4,3] p)
                    <float[3] w = {1, 2, 3}> { p = Mul (x, w) },
                else_branch = b () => (float[4,3] q) { q = Neg (x) }> }""",
            c=holds,
            x=x,
        )
    text(
        "Loop_until",
        """g (int64 n, float[4,3] x) => (float[4,3] y) <bool yes = {1}, float top = {40}> {
            y = Loop (n, yes, x) <body = b (int64 i, bool c, float[4,3] v)
                => (bool d, float[4,3] w) {
                w = Add (v, v)  m = ReduceMax <keepdims = 0> (w)  d = Less (m, top) }> }""",
        n=50,
        x=x,
    )
    text(
        "Loop_stacking",
        """g (float[4,3] x) => (float[3] y, float[4,3] z)
            <int64 n = {4}, bool yes = {1}, float[3] s = {0, 0, 0}> {
            y, z = Loop (n, yes, s) <body = b (int64 i, bool c, float[3] v)
                => (bool d, float[3] w, float[3] o) {
                r = Gather (x, i)  w = Add (v, r)  o = Tanh (w)  d = Identity (c) }> }""",
        x=x,
    )
    text(
        "Loop_growing",
        """g (float[4,3] x) => (float[?,3] y) <int64 n = {3}, bool yes = {1}> {
            y = Loop (n, yes, x) <body = b (int64 i, bool c, float[?,3] v)
                => (bool d, float[?,3] w) {
                t = Sin (v)  w = Concat <axis = 0> (v, t)  d = Identity (c) }> }""",
        x=x,
    )
    text(
        "Loop_of_a_sequence",
        """g (float[4,3] x) => (float[3,4] y) <bool yes = {1}> {
            rows = SplitToSequence <keepdims = 0> (x)  n = SequenceLength (rows)
                none = SequenceEmpty ()
            all = Loop (n, yes, none) <body = b (int64 i, bool c, seq(float[3]) s)
                => (bool d, seq(float[3]) t) {
                r = SequenceAt (rows, i)  e = Exp (r)  t = SequenceInsert (s, e)
                    d = Identity (c) }>
            y = ConcatFromSequence <axis = 1, new_axis = 1> (all) }""",
        x=x,
    )
    text(
        "Scan",
        """g (float[4] s, float[4,3] x) => (float[4] y, float[4,3] z) {
            y, z = Scan (s, x) <num_scan_inputs = 1, scan_input_axes = [1],
                scan_input_directions = [1],
                scan_output_axes = [-1], scan_output_directions = [1],
                body = b (float[4] v, float[4] r) => (float[4] w, float[4] o) { w = Sub (r, v)
                    o = Cos (w) }> }""",
        s=f32(4),
        x=x,
    )
    text(
        "functions",
        """g (float[4,3] x) => (float[4,3] y) { a = local.outer <slope = 0.3> (x)
            y = local.inner (a) }
        <domain: "local", opset_import: ["": 18, "local": 1]>
        outer <slope> (x) => (y) { t = Sin (x)  y = local.inner <alpha: float = @slope> (t) }
        <domain: "local", opset_import: ["": 18]>
        inner <alpha: float = 0.7> (x) => (y) { y = LeakyRelu <alpha: float = @alpha> (x) }""",
        x=x,
    )
    text(
        "shape_arithmetic",
        """g (float[4,3] x) => (float[?,?] y)
            <int64[2] two = {2, -5}, int64[1,1] at = {1}, int64 zero = {0}> {
            s = Shape (x)  p = ReduceProd (s)  q = Mod (s, two)  t = CumSum (s, zero)
                a = Abs (q)
            f = Cast <to = 1> (t)  r = Sqrt (f)  c = Ceil (r)  i = Cast <to = 7> (c)
                u = ScatterND (i, at, p)
            m = Max (a, u)  y = Tile (x, m) }""",
        x=x,
    )


GROUPS = older_opsets, standard, recurrent, control
