"""Small models of ONNX Runtime's own operators."""

import numpy as np
from builder import RANDOM, Stored, f32, fixed, ints, node, weight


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


GROUPS = fused, attention, quantized
