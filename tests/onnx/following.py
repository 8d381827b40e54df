"""Small models whose sizes follow the data, and those of ai.onnx.ml."""

import numpy as np
from builder import RANDOM, f32, fixed, ints, node, text


def selecting() -> None:
    x = f32(5, 4, 3)
    node("NonZero", x > 0.3)
    node("NonZero", np.zeros((4, 3), np.float32))
    node("Compress", x, f32(4) > 0, axis=1)
    node("Compress", x, f32(50) > 0)
    for is_sorted in (0, 1):
        outputs = "y first inverse counts"
        node("Unique", ints(np.int64, 0, 9, 6, 5), outputs=outputs, sorted=is_sorted)
        rows = ints(np.float32, 0, 2, 2, 12, 2)
        node("Unique", rows, outputs=outputs, sorted=is_sorted, axis=1)
    boxes, scores = np.abs(f32(2, 40, 4)), RANDOM.random((2, 3, 40), np.float32)
    for most, least, centred in ((5, 0.3, 0), (100, 0.0, 1), (7, 2.0, 0)):
        settings = fixed([most]), fixed([0.2], np.float32), fixed([least], np.float32)
        node("NonMaxSuppression", boxes, scores, *settings, center_point_box=centred)
    node("TopK", f32(3, 9), np.array([4]), outputs="y at")
    node("Range", np.array(11), np.array(-3), np.array(-4))
    node("Slice", x, np.array([-4, 1]), np.array([9, -1]), fixed([0, 2]), fixed([2, 1]))
    text(
        "masked_mean",
        """g (float[6,5] x) => (float[?] y) <float zero = {0}, int64[1] all = {0}> {
            m = ReduceMax <keepdims = 0> (x, all)  p = Greater (x, zero)  at = NonZero (p)
            t = Transpose (at)  v = GatherND (x, t)  e = Softmax (v)  a = ReduceMean (v)
            y = Concat <axis = 0> (e, a, m, v) }""",
        x=f32(6, 5),
    )
    text(
        "durations",
        """g (float[7,4] x) => (float[?,4] y) <int64 zero = {0}, int64 one = {1},
            int64[1] last = {1}, float three = {3}> {
            s = ReduceMax <keepdims = 0> (x, last)  a = Abs (s)  m = Mul (a, three)  c = Ceil (m)
            d = Cast <to = 7> (c)  ends = CumSum (d, zero)  n = ReduceSum <keepdims = 0> (d)
            r = Range (zero, n, one)  u = Unsqueeze (r, last)  past = GreaterOrEqual (u, ends)
            k = Cast <to = 7> (past)  at = ReduceSum <keepdims = 0> (k, last)
            y = Gather (x, at) }""",
        x=f32(7, 4),
    )


def computed_padding() -> None:
    """As timm computes TensorFlow's, in floats."""
    text(
        "same_padding",
        """g (float[3,7] x) => (float[3,?] y) <float two = {2}, float zero = {0},
            int64[1] last = {1}> {
            s = Shape <start = 1> (x)  n = Cast <to = 1> (s)  h = Div (n, two)  c = Ceil (h)
            e = Mul (c, two)  d = Sub (e, n)  k = Clip (d, zero)  p = Cast <to = 7> (k)
            both = Concat <axis = 0> (p, p)  y = Pad (x, both, , last) }""",
        x=f32(3, 7),
    )


def branching() -> None:
    for holds in (True, False):
        text(
            "shapes_differ",
            """g (float[5,3] x, bool c) => (float[?,?] y) {
                b = If <then_branch = t () => (float[?,?] a) { a = Concat <axis = 0> (x, x) },
                    else_branch = e () => (float[?,?] a) <float zero = {0}> {
                        p = Greater (x, zero)  n = NonZero (p)  a = Cast <to = 1> (n) }> (c)
                y = Softmax <axis = 0> (b) }""",
            x=f32(5, 3),
            c=holds,
        )
    for count in (0, 6):
        text(
            "computed_count",
            """g (float[4,3] x, int64 n) => (float[4,3] y, float[?,4,3] all) {
                y, all = Loop <body = b (int64 i, bool c, float[4,3] v)
                    => (bool d, float[4,3] w, float[4,3] o) {
                    d = Identity (c)  w = Cos (v)  o = Add (v, x) }> (n, , x) }""",
            x=f32(4, 3),
            n=count,
        )
    text(
        "ends_early_and_grows",
        """g (float[4,3] x) => (float[?,3] y, float[?] sums) <bool yes = {1}, float end = {40}> {
            y, sums = Loop <body = b (int64 i, bool c, float[?,3] v)
                => (bool d, float[?,3] w, float o) {
                a = Abs (v)  o = ReduceSum <keepdims = 0> (a)  d = Less (o, end)
                w = Concat <axis = 0> (v, x) }> (, yes, x) }""",
        x=f32(4, 3),
    )


def tree_nodes(trees: int, modes: list[str]) -> tuple[dict, list[tuple[int, int]]]:
    """The attributes of full trees of three levels, and each leaf's tree and node."""
    nodes = [(tree, at) for tree in range(trees) for at in range(15)]
    return {
        "nodes_treeids": [tree for tree, _ in nodes],
        "nodes_nodeids": [at for _, at in nodes],
        "nodes_modes": [f"BRANCH_{RANDOM.choice(modes)}" if at < 7 else "LEAF" for _, at in nodes],
        "nodes_featureids": RANDOM.integers(0, 6, len(nodes)).tolist(),
        "nodes_values": (RANDOM.integers(-2, 3, len(nodes)) / 2).tolist(),
        "nodes_truenodeids": [(2 * at + 1) * (at < 7) for _, at in nodes],
        "nodes_falsenodeids": [(2 * at + 2) * (at < 7) for _, at in nodes],
        "nodes_missing_value_tracks_true": RANDOM.integers(0, 2, len(nodes)).tolist(),
    }, [it for it in nodes if it[1] >= 7]


def leaves(prefix: str, places: list[tuple[int, int, int]], scale: float, signed: bool) -> dict:
    values = f32(len(places)) * scale
    columns = zip(("treeids", "nodeids", "ids"), zip(*places, strict=True), strict=True)
    weights = (values if signed else np.abs(values)).tolist()
    return {f"{prefix}_{name}": it for name, it in columns} | {f"{prefix}_weights": weights}


def trees() -> None:
    # Many values equal a threshold, and some are missing.
    x = np.where(f32(37, 6) > 1.3, np.nan, ints(np.float32, -3, 4, 37, 6) / 2).astype(np.float32)
    every = ["LEQ", "LT", "GTE", "GT", "EQ", "NEQ"]
    for modes, how in ((["LEQ"], "SUM"), (every, "AVERAGE"), (every, "MIN"), (["LT"], "MAX")):
        nodes, ends = tree_nodes(21, modes)
        targets = leaves("target", [(*it, at) for it in ends for at in range(2)], 1, True)
        options = {"n_targets": 2, "aggregate_function": how, "base_values": [0.5, -1.0]}
        for rows in (x, x.astype(np.float64)):
            node("ml.TreeEnsembleRegressor", rows, **nodes, **targets, **options)
    nodes, ends = tree_nodes(12, ["LEQ", "LT"])
    kinds = [
        (3, [(*it, it[0] % 3) for it in ends], True, "SOFTMAX", [0.1, 0.2, 0.3]),
        (3, [(*it, at) for it in ends for at in range(3)], False, "NONE", []),
        (3, [(*it, it[0] % 3) for it in ends], True, "LOGISTIC", []),
        (2, [(*it, 0) for it in ends], True, "LOGISTIC", [0.25]),
        (2, [(*it, 0) for it in ends], True, "NONE", []),
        (2, [(*it, 0) for it in ends], False, "NONE", []),
    ]
    for count, places, signed, transform, base in kinds:
        options = {"classlabels_int64s": [7, 3, 5][:count], "post_transform": transform}
        options |= leaves("class", places, 0.05, signed) | ({"base_values": base} if base else {})
        node("ml.TreeEnsembleClassifier", x, outputs="label scores", **nodes, **options)


def classical() -> None:
    x = f32(9, 4)

    def numbers(count: int) -> list[float]:
        return f32(count).tolist()

    for count, transform in ((3, "SOFTMAX"), (2, "LOGISTIC"), (3, "NONE"), (1, "NONE")):
        layer = {"coefficients": numbers(4 * count), "intercepts": numbers(count)}
        layer |= {"post_transform": transform}
        labels = [4, 2, 9][: max(count, 2)]
        node("ml.LinearClassifier", x, outputs="label scores", classlabels_ints=labels, **layer)
        node("ml.LinearRegressor", x, targets=count, **layer)
    node("ml.Scaler", x, offset=numbers(4), scale=numbers(4))
    node("ml.Scaler", ints(np.int64, 0, 9, 5, 4), offset=[1.5], scale=[0.25])
    for norm in ("MAX", "L1", "L2"):
        node("ml.Normalizer", x * (np.arange(9)[:, None] > 0).astype(np.float32), norm=norm)
    node("ml.Binarizer", x, threshold=0.2)
    gaps = np.where(x > 0.5, np.nan, x).astype(np.float32)
    node("ml.Imputer", gaps, imputed_value_floats=numbers(4), replaced_value_float=np.nan)
    codes = ints(np.int64, 0, 6, 7, 2)
    node("ml.OneHotEncoder", codes, cats_int64s=[5, 1, 2, 4])
    node("ml.LabelEncoder", codes, keys_int64s=[1, 4], values_floats=[2.5, 7.0], default_float=9.0)
    node("ml.ArrayFeatureExtractor", x, fixed([3, 0, 3]))
    node("ml.FeatureVectorizer", x, f32(9, 2), inputdimensions=[3, 4])


def shared_cache() -> None:
    """The past is a buffer of 12 positions, of which the first few count."""
    for lengths, count in (([4, 7], 1), ([2, 2], 3)):
        # ONNX Runtime leaves the rest as it comes.
        held = (np.arange(12) <= np.array(lengths)[:, None] - count)[:, None, :, None]
        past = [f32(2, 2, 12, 8) * held for _ in range(2)]
        new = f32(2, count, 32), f32(2, count, 16), f32(2, count, 16)
        ends = np.array(lengths, np.int32), np.array(max(lengths) + 1, np.int32)
        options = {"num_heads": 4, "kv_num_heads": 2}
        node("ms.GroupQueryAttention", *new, *past, *ends, outputs="y keys values", **options)


def merged_decoder() -> None:
    """One layer of it, whose first call has a past that it does not read."""
    for count, past in ((5, 0), (1, 5), (2, 9)):
        text(
            "merged_decoder",
            """g (float[2,3,COUNT,8] x, float[2,3,PAST,8] past, bool[1] cached)
                => (float[2,3,?,8] y, float[2,3,?,8] present) {
                y, present = If <then_branch = t () => (float[?,?,?,?] a, float[?,?,?,?] k) {
                    k = Concat <axis = 2> (past, x)  u = Transpose <perm = [0, 1, 3, 2]> (k)
                    s = MatMul (x, u)  w = Softmax (s)  a = MatMul (w, k) },
                else_branch = e () => (float[?,?,?,?] a, float[?,?,?,?] k) {
                    k = Identity (x)  u = Transpose <perm = [0, 1, 3, 2]> (k)
                    s = MatMul (x, u)  w = Softmax (s)  a = MatMul (w, k) }> (cached) }""".replace(
                "COUNT", str(count)
            ).replace("PAST", str(past)),
            x=f32(2, 3, count, 8),
            past=f32(2, 3, past, 8),
            cached=[past > 0],
        )


GROUPS = selecting, computed_padding, branching, trees, classical, shared_cache, merged_decoder
