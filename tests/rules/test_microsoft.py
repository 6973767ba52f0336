import numpy as np
import onnx
import pytest
from hypothesis import given

from tests.rules.quantized import (
    BYTES,
    SEEDS,
    codes,
    floats,
    make,
    maybe,
    middle,
    pick,
    scales,
    single,
)
from tests.support import (
    assert_fixes,
    at_opset,
    build_failure,
    error,
    fired,
    operators,
    rewrite,
    run,
    run_engine,
)

INT4, UINT4 = (
    onnx.helper.tensor_dtype_to_np_dtype(t) for t in (onnx.TensorProto.INT4, onnx.TensorProto.UINT4)
)


def node(rng, op_type, inputs, fed, outputs="y", dynamic=(0, 1), **attributes):
    """One com.microsoft node, at some opset, with static or dynamic shapes."""
    opset, dynamic = pick(rng, 12, 14, 17, 18), pick(rng, (), dynamic)
    return single(f"com.microsoft.{op_type}", inputs, fed, outputs, opset, dynamic, **attributes)


def gelu(rng):
    op_type = pick(rng, "Gelu", "BiasGelu", "FastGelu", "QuickGelu")
    bias = {"BiasGelu": floats(rng, 6), "FastGelu": maybe(rng, floats(rng, 6))}.get(op_type)
    alpha = pick(rng, None, 1.0, -0.5) if op_type == "QuickGelu" else None
    x = floats(rng, *pick(rng, (), (3,), (2, 3)), 6) * 4
    return node(rng, op_type, {"x": x, "b": bias}, "x", alpha=alpha)


def fused_conv(rng):
    activation, params = pick(
        rng,
        *[(name, None) for name in ("Relu", "Tanh", "Sigmoid")],
        *[("LeakyRelu", [0.3]), ("Clip", [-0.5, 1.0]), ("HardSigmoid", [0.1, 0.4])],
    )
    inputs = {"x": floats(rng, 2, 4, 5, 5), "w": floats(rng, 6, 2, 3, 3)}
    inputs |= {"b": maybe(rng, floats(rng, 6)), "z": maybe(rng, floats(rng, 2, 6, 3, 3))}
    settings = {"activation": activation, "activation_params": params, "group": 2}
    return node(
        rng, "FusedConv", inputs, "xz", dynamic=(0,), pads=[1] * 4, strides=[2, 2], **settings
    )


def fused_gemm(rng):
    settings = pick(
        rng,
        *[{"activation": name} for name in ("Relu", "Tanh", "Softplus", "Softsign")],
        *[
            {"activation": n, "activation_alpha": 0.3}
            for n in ("LeakyRelu", "ThresholdedRelu", "Elu")
        ],
        {"activation": "HardSigmoid", "activation_alpha": 0.3, "activation_beta": 0.2},
        {"activation": "Selu", "activation_alpha": 0.3, "activation_gamma": 2.0},
    )
    settings |= {"transA": pick(rng, 0, 1), "transB": pick(rng, 0, 1), "alpha": 0.5, "beta": 2.0}
    inputs = {"a": floats(rng, 4, 4), "b": floats(rng, 4, 4), "c": maybe(rng, floats(rng, 4))}
    return node(rng, "FusedGemm", inputs, "a", **settings)


def fused_matmul(rng):
    op_type, flags = (
        pick(rng, "FusedMatMul", "FusedMatMul", "TransposeMatMul"),
        ["transA", "transB"],
    )
    ranks = rng.integers(1, 5, 2)
    if op_type == "FusedMatMul" and ranks[0] > 2:
        ranks[1], flags = ranks[0], [*flags, "transBatchA", "transBatchB"]
    inputs = {name: floats(rng, *[3] * rank) for name, rank in zip("ab", ranks, strict=True)}
    settings = {flag: pick(rng, 0, 1) for flag in flags}
    settings["transA"] *= tuple(ranks) != (2, 1)  # which is declined
    return node(rng, op_type, inputs, "ab", alpha=pick(rng, None, 0.25), **settings)


def skip_norm(rng):
    inputs = {"x": floats(rng, 2, 3, 8), "s": floats(rng, *pick(rng, (2,), (1,), ()), 3, 8)}
    inputs |= {
        "g": floats(rng, 8),
        "beta": maybe(rng, floats(rng, 8)),
        "b": maybe(rng, floats(rng, 8)),
    }
    op_type = pick(rng, "SkipLayerNormalization", "SkipSimplifiedLayerNormalization")
    if "Simplified" in op_type:
        del inputs["beta"]
    outputs, epsilon = pick(rng, "y", "y,,,total"), pick(rng, None, 0.1)
    return node(rng, op_type, inputs, "xs", outputs, epsilon=epsilon)


def simplified_norm(rng):
    x, axis = floats(rng, 2, 3, 4), pick(rng, -1, -2, 0, 1, 2)
    inputs, outputs = {"x": x, "g": floats(rng, *x.shape[axis:])}, pick(rng, "y", "y,inverse")
    epsilon, opset = pick(rng, None, 0.1), pick(rng, 12, 17)
    operator = "SimplifiedLayerNormalization"
    return single(operator, inputs, "x", outputs, opset, axis=axis, epsilon=epsilon)


def early_norm(rng):
    x, axis = floats(rng, 2, 3, 4), pick(rng, -1, -2, 1)
    inputs = {
        "x": x,
        "g": floats(rng, *x.shape[axis:]),
        "b": maybe(rng, floats(rng, *x.shape[axis:])),
    }
    return single("LayerNormalization", inputs, "x", at=pick(rng, 11, 14), axis=axis)


def embedding(rng):
    def ids(limit, batch=2):
        return rng.integers(0, limit, (batch, 5), np.int32)

    segments, quantized = maybe(rng, ids(2)), rng.integers(2)
    shapes = {"words": (9, 8), "places": (6, 8), "kinds": (2, 8), "gamma": (8,), "beta": (8,)}
    tables = {
        n: codes(rng, np.uint8, *s) if quantized else floats(rng, *s) for n, s in shapes.items()
    }
    tables["kinds"] = None if segments is None else tables["kinds"]
    inputs = {"x": ids(9), "s": segments, **tables, "m": maybe(rng, ids(2))}
    if not quantized:
        inputs["p"] = maybe(rng, ids(6, pick(rng, 1, 2)))
        return node(rng, "EmbedLayerNormalization", inputs, "xsmp", "y,lengths,total")
    inputs |= {f"{n}_scale": None if t is None else scales(rng) for n, t in tables.items()}
    inputs |= {f"{n}_zero": None if t is None else codes(rng, np.uint8) for n, t in tables.items()}
    return node(rng, "QEmbedLayerNormalization", inputs, "xsm", "y,lengths")


def key_mask(rng, queries, keys):
    """Any form of mask. Each leaves a query the first key, for -10000 would round the scores."""
    ends = rng.integers(1, keys + 1, 2, np.int32)
    raw = rng.integers(0, 2, (2, queries, keys), np.int32)
    raw[..., 0] = 1
    return pick(rng, None, ends, np.concatenate([ends, ends * 0]), raw[:, 0].copy(), raw)


def attention_settings(rng):
    settings = {"num_heads": 2, "unidirectional": pick(rng, 0, 1), "scale": pick(rng, None, 0.3)}
    return settings | {"mask_filter_value": pick(rng, None, -2.0)}


def attention(rng):
    tokens, earlier = pick(rng, 1, 4), pick(rng, 0, 3)
    sizes = None if earlier else pick(rng, None, [8, 8, 4])
    width = sum(sizes or [24])
    inputs = {"x": floats(rng, 2, tokens, 6), "w": floats(rng, 6, width), "b": floats(rng, width)}
    inputs["m"] = key_mask(rng, tokens, tokens + earlier)
    inputs["p"] = floats(rng, 2, 2, 2, earlier, 4) if earlier else None
    inputs["a"] = None if earlier else maybe(rng, floats(rng, pick(rng, 1, 2), 2, tokens, tokens))
    outputs, settings = "y,present" if earlier else "y", attention_settings(rng)
    return node(rng, "Attention", inputs, "xmpa", outputs, qkv_hidden_sizes=sizes, **settings)


def quantized_attention(rng):
    earlier, w_type, columns = pick(rng, 0, 3), pick(rng, np.uint8, np.int8), pick(rng, (), (24,))
    inputs = {"x": codes(rng, np.uint8, 2, 4, 6), "w": codes(rng, w_type, 6, 24)}
    inputs |= {"b": floats(rng, 24), "xs": scales(rng) / 4, "ws": scales(rng, *columns) / 4}
    inputs |= {"m": key_mask(rng, 4, 4 + earlier), "z": codes(rng, np.uint8)}
    inputs |= {
        "wz": codes(rng, w_type, *columns),
        "p": floats(rng, 2, 2, 2, 3, 4) if earlier else None,
    }
    outputs = "y,present" if earlier else "y"
    return node(rng, "QAttention", inputs, "xmpz", outputs, **attention_settings(rng))


def multi_head(rng):
    queries, earlier = pick(rng, 1, 4), pick(rng, 0, 0, 3)
    keys = queries if earlier else pick(rng, 4, 5)
    shape = (2, keys, 8) if earlier else pick(rng, (2, keys, 8), (2, 2, keys, 4))
    inputs = {"q": floats(rng, 2, queries, 8), "k": floats(rng, *shape), "v": floats(rng, *shape)}
    inputs |= {"b": maybe(rng, floats(rng, 24)), "m": key_mask(rng, queries, keys + earlier)}
    if inputs["m"] is not None and inputs["m"].shape == (4,):
        inputs["m"] = None
    inputs["a"] = maybe(rng, floats(rng, pick(rng, 1, 2), pick(rng, 1, 2), queries, keys + earlier))
    inputs |= {name: floats(rng, 2, 2, earlier, 4) if earlier else None for name in "KV"}
    outputs = "y,keys,values" if earlier else "y"
    return node(rng, "MultiHeadAttention", inputs, "qkvmaKV", outputs, **attention_settings(rng))


def group_query(rng):
    kv_heads, is_prompt = pick(rng, 1, 2, 4), rng.integers(2)
    batch, tokens = (2, 4) if is_prompt else pick(rng, (2, 1), (1, 3))
    lengths = np.full(batch, tokens) + (0 if is_prompt else rng.integers(1, 6, batch))
    held = pick(rng, lengths.max() - tokens, 9)  # a cache that grows, or one with room
    widths = {"q": 64, "k": 16 * kv_heads, "v": 16 * kv_heads}
    inputs = {name: floats(rng, batch, tokens, width) for name, width in widths.items()}
    if rng.integers(2):
        inputs = {"q": np.concatenate(list(inputs.values()), 2), "k": None, "v": None}
    has_past, rotary = not is_prompt or rng.integers(2), pick(rng, 0, 1)
    inputs |= {name: floats(rng, batch, kv_heads, held, 16) if has_past else None for name in "KV"}
    inputs |= {"l": (lengths - 1).astype(np.int32), "t": np.int32(lengths.max())}
    inputs |= {name: floats(rng, 12, 8) if rotary else None for name in ("cos", "sin")}
    inputs["p"] = maybe(rng, rng.integers(0, 9, (batch, tokens))) if rotary > is_prompt else None
    inputs["a"] = maybe(rng, floats(rng, batch, 4, tokens, lengths.max()))
    inputs["sink"] = maybe(rng, floats(rng, 4))
    settings = {"do_rotary": rotary, "rotary_interleaved": pick(rng, 0, 1)}
    settings |= {"scale": pick(rng, None, 0.1), "softcap": pick(rng, None, 1.5)}
    settings |= {"local_window_size": pick(rng, -1, 2), "smooth_softmax": pick(rng, None, 1)}
    settings |= {"num_heads": 4, "kv_num_heads": kv_heads}
    return node(rng, "GroupQueryAttention", inputs, "qkvKVlpa", "y,keys,values", (0,), **settings)


def rotary(rng):
    rotated, shape = pick(rng, None, 4, 8), pick(rng, (2, 3, 16), (2, 2, 3, 8))
    inputs = {"x": floats(rng, *shape), "p": pick(rng, np.array([2]), rng.integers(0, 6, (2, 3)))}
    inputs |= {name: floats(rng, 6, (rotated or 8) // 2) for name in ("cos", "sin")}
    settings = {"rotary_embedding_dim": rotated, "num_heads": 2 if rotated else pick(rng, None, 2)}
    return node(rng, "RotaryEmbedding", inputs, "xp", interleaved=pick(rng, 0, 1), **settings)


def inverse(rng):
    size, batch = pick(rng, 1, 2, 3, 4, 9, 16), pick(rng, (), (3,), (2, 2))
    shuffled = rng.permutation(np.eye(size, dtype=np.float32))
    x = shuffled * size + floats(rng, *batch, size, size) * rng.integers(0, 2, (size, size)) / 4
    return node(rng, "Inverse", {"x": x.astype(np.float32)}, "x", dynamic=range(len(batch)))


def nbits(rng):
    bits, block, rows = pick(rng, 4, 4, 8, 2), pick(rng, 16, 32), pick(rng, 32, 40, 96)
    columns, blocks = pick(rng, 3, 8), -(-rows // block)
    inputs = {
        "x": floats(rng, 2, 3, rows),
        "w": codes(rng, np.uint8, columns, blocks, block * bits // 8),
    }
    inputs["s"] = floats(rng, *pick(rng, (columns, blocks), (columns * blocks,)))
    fractional = floats(rng, columns, blocks) + 8 if bits == 4 else None
    inputs["z"] = pick(rng, None, codes(rng, np.uint8, columns, -(-blocks * bits // 8)), fractional)
    is_packed = inputs["z"] is not None and inputs["z"] is not fractional
    can_reorder = bits == 4 and rows % block == 0 and not is_packed and rng.integers(2)
    inputs["g"] = rng.permutation(np.arange(rows, dtype=np.int32) // block) if can_reorder else None
    inputs["b"] = maybe(rng, floats(rng, columns))
    return node(rng, "MatMulNBits", inputs, "x", K=rows, N=columns, bits=bits, block_size=block)


def gather_quantized(rng):
    dtype, indices = (
        pick(rng, np.uint8, INT4, UINT4),
        rng.integers(-20, 20, pick(rng, (3,), (2, 3))),
    )
    if dtype == np.uint8:
        bits = pick(rng, 4, 8)
        settings, shape = {"bits": bits}, (20, 4)
        data, zeros = codes(rng, dtype, 20, 8 * bits), codes(rng, dtype, 20, bits // 2)
    else:
        settings = {"gather_axis": pick(rng, 0, 1), "quantize_axis": pick(rng, 0, -1)}
        shape = (20, 3) if settings["quantize_axis"] else (2, 40)
        data, zeros = (rng.integers(0, 8, s).astype(dtype) for s in ((20, 40), shape))
    inputs = {"w": data, "x": indices, "s": floats(rng, *shape), "z": maybe(rng, zeros)}
    return node(rng, "GatherBlockQuantized", inputs, "x", block_size=16, **settings)


def integer_to_float(rng):
    w_type, columns = pick(rng, np.uint8, np.int8), pick(rng, (), (4,))
    w, w_scale, bias = codes(rng, w_type, 20, 4), scales(rng, *columns), maybe(rng, floats(rng, 4))
    w_zero = maybe(rng, codes(rng, w_type, *columns))
    if rng.integers(2):
        inputs = {"x": floats(rng, 2, 3, 20), "w": w, "ws": w_scale, "wz": w_zero, "b": bias}
        return node(rng, "DynamicQuantizeMatMul", inputs, "x")
    inputs = {"x": codes(rng, np.uint8, 2, 3, 20), "w": w, "s": scales(rng), "ws": w_scale}
    inputs |= {"z": maybe(rng, codes(rng, np.uint8)), "wz": w_zero, "b": bias}
    return node(rng, "MatMulIntegerToFloat", inputs, "xsz")


def grid(rng, name, dtype, symmetric, factor=1, shape=()):
    zero = middle(dtype, *shape) if symmetric else codes(rng, dtype, *shape)
    return {f"{name}s": scales(rng, *shape) * factor, f"{name}z": zero}


def qgemm(rng):
    dtype, symmetric = pick(rng, np.uint8, np.int8), rng.integers(2)
    inputs = {"a": codes(rng, dtype, 9, 9), **grid(rng, "a", dtype, symmetric)}
    inputs |= {
        "b": codes(rng, np.int8, 9, 9),
        **grid(rng, "b", np.int8, symmetric, 1, pick(rng, (), (9,))),
    }
    inputs["c"] = maybe(rng, rng.integers(-9000, 9000, 9, np.int32))
    inputs |= maybe(rng, grid(rng, "y", dtype, symmetric, 20)) or {}
    settings = {"transA": pick(rng, 0, 1), "transB": pick(rng, 0, 1), "alpha": pick(rng, None, 0.5)}
    return node(rng, "QGemm", inputs, "a", dynamic=(), **settings)


def qlinear(rng, op_type, dtype):
    symmetric, last = rng.integers(2), pick(rng, 0, 1)
    a = {"a": codes(rng, dtype, 2, 3, 4, 5), **grid(rng, "a", dtype, symmetric)}
    b_shape = (2, 3, 4, 5) if op_type == "Concat" else (3, 1, 5)
    b = {"b": codes(rng, dtype, *b_shape), **grid(rng, "b", dtype, symmetric)}
    y = grid(rng, "y", dtype, symmetric, 0.2 if op_type in ("Sigmoid", "Softmax") else 1)
    inputs, settings = {
        "Add": (a | b | y, {}),
        "Mul": (a | b | y, {}),
        "Sigmoid": (a | y, {}),
        "LeakyRelu": (a | y, {"alpha": pick(rng, None, 0.2)}),
        "Softmax": (a | y, {"axis": pick(rng, -1, 1), "opset": pick(rng, 11, 13)}),
        "AveragePool": (a | y, {"kernel_shape": [2, 3], "pads": [1] * 4, "channels_last": last}),
        "GlobalAveragePool": (a | y, {"channels_last": last}),
        "Concat": (y | a | b, {"axis": pick(rng, 1, -1)}),
        "Where": ({"c": floats(rng, 4, 5) > 0} | a | b | y, {}),
    }[op_type]
    return node(rng, f"QLinear{op_type}", inputs, "abc", dynamic=(0, 2), **settings)


def contrib_pair(rng):
    feeds, dtype = {"x": floats(rng, 2, 3)}, pick(rng, np.int8, np.uint8, np.int16, np.uint16)
    body = "q = com.microsoft.QuantizeLinear(x, s, z) y = com.microsoft.DequantizeLinear(q, s, z)"
    zero = pick(rng, dtype(0), codes(rng, dtype))
    return make(body, feeds, {"s": scales(rng), "z": zero}), feeds


# Each maker of cases, with its rule and a target that needs the rule for all of them.
FAMILIES = {
    gelu: ("lower-ms-gelu", "8.5"),
    fused_conv: ("lower-ms-fused", "rtx"),
    fused_gemm: ("lower-ms-fused", "rtx"),
    fused_matmul: ("lower-ms-fused", "rtx"),
    skip_norm: ("lower-ms-norm", "8.6"),
    simplified_norm: ("lower-ms-norm", "8.6"),
    early_norm: ("early-layer-norm", "rtx"),
    embedding: ("lower-ms-embedding", "rtx"),
    attention: ("lower-ms-attention", "rtx"),
    quantized_attention: ("lower-ms-attention", "rtx"),
    multi_head: ("lower-ms-multi-head-attention", "rtx"),
    group_query: ("lower-ms-group-query-attention", "rtx"),
    rotary: ("lower-ms-rotary", "rtx"),
    inverse: ("lower-ms-inverse", "rtx"),
    nbits: ("lower-ms-matmul-nbits", "rtx"),
    gather_quantized: ("lower-ms-gather-quantized", "rtx"),
    integer_to_float: ("lower-ms-quantized-product", "rtx"),
    qgemm: ("lower-ms-quantized-product", "rtx"),
    contrib_pair: ("lower-qdq", "rtx"),
}
BUILT = [attention, multi_head, group_query, embedding, inverse, nbits, gather_quantized]


def each(families):
    return pytest.mark.parametrize("family", families, ids=lambda family: family.__name__)


@each(FAMILIES)
@given(rng=SEEDS)
def test_the_rewrite_matches_onnxruntime(family, rng):
    rule, target = FAMILIES[family]
    assert_fixes(rule, *family(rng), target=target)


QLINEAR = ["Add", "Mul", "Sigmoid", "LeakyRelu", "Softmax", "Concat", "Where"]


@pytest.mark.parametrize("op_type", [*QLINEAR, "AveragePool", "GlobalAveragePool"])
@given(rng=SEEDS, dtype=BYTES)
def test_qlinear_operators_give_the_same_codes(op_type, rng, dtype):
    assert_fixes("lower-ms-qlinear", *qlinear(rng, op_type, dtype))


def test_qlinear_add_breaks_ties_as_onnxruntime_does():
    every = np.arange(256, dtype=np.uint8)
    half, zero = np.float32(0.1), np.uint8(7)
    inputs = {"a": every[:, None], "s": half, "z": zero, "b": every, "t": half, "u": zero}
    case = single("com.microsoft.QLinearAdd", inputs | {"v": half * 2, "w": zero}, "ab")
    assert_fixes("lower-ms-qlinear", *case)


def test_a_mask_may_say_where_each_sequence_starts():
    rng = np.random.default_rng(0)
    inputs = {"x": floats(rng, 2, 5, 4), "w": floats(rng, 4, 12), "b": floats(rng, 12)}
    inputs["m"] = np.int32([5, 4, 2, 1])
    case = single("com.microsoft.Attention", inputs, "xm", dynamic=(0, 1), num_heads=2)
    assert_fixes("lower-ms-attention", *case)


def symmetric_nbits():
    rng = np.random.default_rng(0)
    inputs = {
        "x": floats(rng, 2, 64),
        "w": codes(rng, np.uint8, 32, 2, 16),
        "s": floats(rng, 32, 2),
    }
    return single("com.microsoft.MatMulNBits", inputs, "x", K=64, N=32, block_size=32)


def test_symmetric_four_bit_weights_stay_four_bits_where_the_target_has_them():
    model, feeds = symmetric_nbits()
    fixed = assert_fixes("lower-ms-matmul-nbits", model, feeds, target="rtx-1.7")
    assert operators(fixed) == ["DequantizeLinear", "MatMul"]
    assert onnx.TensorProto.INT4 in {weight.data_type for weight in fixed.graph.initializer}
    assert_fixes("lower-ms-matmul-nbits", model, feeds, target="8.5")


def rms_norm_of_shifted_values(call):
    rng = np.random.default_rng(0)
    feeds = {"x": floats(rng, 2, 3, 4) + 3}
    return make(f"y = {call}", feeds, {"g": floats(rng, 4)}), feeds


RMS_NORMS = [
    "SimplifiedLayerNormalization(x, g)",
    "com.microsoft.SkipSimplifiedLayerNormalization(x, x, g)",
]


@pytest.mark.parametrize("call", RMS_NORMS)
def test_rms_norms_are_written_out_where_the_parser_subtracts_the_mean(call):
    model, feeds = rms_norm_of_shifted_values(call)
    assert_fixes("lower-ms-norm", model, feeds, target="rtx-1.4")
    assert "lower-ms-norm" not in fired(rewrite(model, "rtx-1.5"))


@pytest.mark.gpu("rtx-1.4")
@pytest.mark.parametrize("call", RMS_NORMS)
def test_only_a_written_out_rms_norm_keeps_the_mean_on_an_engine(call):
    model, feeds = rms_norm_of_shifted_values(call)
    (want,), fixed = run(model, feeds), rewrite(model, "rtx-1.4").proto
    assert error(want, run_engine(model, feeds)[0]) > 0.1
    assert error(want, run_engine(fixed, feeds)[0]) < 1e-4


def test_types_are_known_after_an_operator_that_the_target_parses_itself():
    rng = np.random.default_rng(0)
    body = """
        a = com.microsoft.Gelu(x) b = SimplifiedLayerNormalization(a, g)
        y = com.microsoft.FusedMatMul<transB=1>(b, b)
    """
    feeds = {"x": floats(rng, 2, 3, 4)}
    model = make(body, feeds, {"g": floats(rng, 4)})
    fixed = assert_fixes("lower-ms-fused", model, feeds, target="rtx-1.7")
    assert operators(fixed)[:2] == ["Gelu", "SimplifiedLayerNormalization"]


@pytest.mark.parametrize(
    ("inputs", "call", "advice"),
    [
        ("float[N,N] x", "Inverse(x)", "export it with a static one"),
        ("float[17,17] x", "Inverse(x)", "more than 16 rows"),
        ("float[1,2,4] x, float[4,12] w", "Attention<num_heads=2, do_rotary=1>(x, w)", "do_rotary"),
        ("float[1,2,2,3,4] x", "MultiHeadAttention<num_heads=2>(x)", "packed"),
        ("float[2,2] x", 'FusedGemm<activation="ScaledTanh">(x, x)', "ScaledTanh"),
    ],
)
def test_what_has_no_rewrite_is_reported(inputs, call, advice):
    text = f"g ({inputs}) => (float[A,B] y) {{ y = com.microsoft.{call} }}"
    result = rewrite(at_opset(17, text, microsoft=True))
    (finding,) = result.findings
    assert advice in finding.advice
    assert not any(rule.startswith("lower") for rule in fired(result))


@each(BUILT)
def test_the_result_builds(family):
    model, feeds = family(np.random.default_rng(1))
    assert build_failure(rewrite(model).proto, feeds) is None


@pytest.mark.gpu
@each([*BUILT, skip_norm, simplified_norm, gelu, lambda rng: symmetric_nbits()])
def test_an_engine_computes_the_same(family):
    model, feeds = family(np.random.default_rng(1))
    actual = run_engine(rewrite(model).proto, feeds)
    for want, got in zip(run(model, feeds), actual, strict=True):
        assert np.array_equal(want, got) or error(want, got) < 5e-3  # TF32
