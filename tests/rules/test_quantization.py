import numpy as np
import onnx
import pytest
from hypothesis import given
from hypothesis import strategies as st

import onnxfix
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
    assert_same,
    build_failure,
    error,
    installation,
    operators,
    rewrite,
    run,
    run_engine,
)

PAIR = "q = QuantizeLinear{0}(x, s, z) y = DequantizeLinear{0}(q, s, z)"
RANGES = {
    "INT8": (-128, 127),
    "UINT8": (0, 255),
    "INT16": (-32768, 32767),
    "UINT16": (0, 65535),
    "INT4": (-8, 7),
    "UINT4": (0, 15),
    "INT2": (-2, 1),
    "UINT2": (0, 3),
}


def typed(name, array):
    return np.asarray(array).astype(
        onnx.helper.tensor_dtype_to_np_dtype(getattr(onnx.TensorProto, name))
    )


def nonzero_codes(rng, name, shape):
    drawn = rng.integers(*RANGES[name], shape, endpoint=True)
    return typed(name, np.where(drawn % 128, drawn, 1))


def layout(rng, shape):
    """The attributes and the scale's shape: per tensor, per axis or in blocks."""
    axis, block = int(rng.integers(-len(shape), len(shape))), int(rng.integers(2, 5))
    blocked = list(shape)
    blocked[axis] = -(-shape[axis] // block)
    per_axis, in_blocks = f"<axis={axis}>", f"<axis={axis}, block_size={block}>"
    options = [("", ()), (per_axis, (shape[axis],)), (in_blocks, tuple(blocked))]
    return pick(rng, *options[: 3 if np.prod(blocked) > 1 else 2])


def exactly(rule, model, feeds, **options):
    return assert_fixes(rule, model, feeds, tolerance=0, **options)


def messages(model, target="rtx"):
    return " ".join(finding.message for finding in onnxfix.check(model, target=target).findings)


@given(SEEDS, st.sampled_from(list(RANGES)), st.lists(st.integers(2, 7), min_size=1, max_size=4))
def test_an_asymmetric_pair_of_any_width_is_exact(rng, name, shape):
    settings, scale_shape = layout(rng, shape)
    ties = (rng.integers(-600, 600, shape) / 8).astype(np.float32)
    scale = pick(rng, np.full(scale_shape, 0.25, np.float32), scales(rng, *scale_shape) * 9)
    feeds, weights = {"x": ties}, {"s": scale, "z": nonzero_codes(rng, name, scale_shape)}
    opset = 25 if name.endswith("2") else 21
    model = make(PAIR.format(settings), feeds, weights, opset=opset, dynamic=pick(rng, (), (0, 1)))
    assert "QuantizeLinear" not in operators(exactly("lower-qdq", model, feeds))


@given(SEEDS, st.sampled_from(list(RANGES)), st.lists(st.integers(2, 9), min_size=1, max_size=3))
def test_a_weight_with_any_zero_point_and_scale_is_exact(rng, name, shape):
    settings, scale_shape = layout(rng, shape)
    signs = rng.integers(-1, 2, scale_shape).astype(np.float32)
    weights = {"w": nonzero_codes(rng, name, shape), "z": nonzero_codes(rng, name, scale_shape)}
    weights["s"], feeds = scales(rng, *scale_shape) * signs, {"x": floats(rng, *shape)}
    body = f"d = DequantizeLinear{settings}(w, s, z) y = Add(x, d)"
    exactly("lower-qdq", make(body, feeds, weights, opset=25 if name.endswith("2") else 21), feeds)


@given(SEEDS, BYTES, st.sampled_from([10, 13, 19]), st.sampled_from([(), (0,), (3,), (2, 3)]))
def test_run_time_grids_and_quantised_inputs_and_outputs(rng, dtype, opset, shape):
    grid = {"s": scales(rng), "z": codes(rng, dtype)}
    for operator, x in (
        ("Quantize", floats(rng, *shape)),
        ("Dequantize", codes(rng, dtype, *shape)),
    ):
        exactly("lower-qdq", *single(f"{operator}Linear", {"x": x, **grid}, "xsz", at=opset))


@pytest.mark.parametrize("saturate", [0, 1])
@pytest.mark.parametrize("name", ["FLOAT8E4M3FN", "FLOAT8E4M3FNUZ", "FLOAT8E5M2", "FLOAT8E5M2FNUZ"])
def test_fp8_rounds_at_every_value_and_tie(name, saturate):
    zero = typed(name, 0)
    values = np.arange(256, dtype=np.uint8).view(zero.dtype).astype(np.float32)
    values = np.sort(values[np.isfinite(values)])
    ties = (values[1:] + values[:-1]) / 2
    near = [np.nextafter(x, to, dtype=np.float32) for x in (values, ties) for to in (-1e9, 1e9)]
    feeds = {"x": np.concatenate([values, ties, *near, np.float32([1e6, -1e6, np.nan])])}
    body = f"q = QuantizeLinear<saturate={saturate}>(x, s, z) y = DequantizeLinear(q, s, z)"
    model = make(body, feeds, {"s": np.float32(-1), "z": zero}, opset=19)
    exactly("lower-qdq", model, feeds)


def between_a_pair(movement, zero, opset=17):
    rng = np.random.default_rng(0)
    feeds = {"x": floats(rng, 1, 4, 4, 4) * 2}
    weights = {"s": np.float32(0.02), "z": zero, "i": np.array([2, 0]), "to": np.array([8, 8])}
    weights |= {"pads": np.array([0, 0, 1, 0, 0, 0, 0, 2]), "up": np.float32([1, 1, 2, 2])}
    body = f"q = QuantizeLinear(x, s, z) {movement} y = DequantizeLinear(m, s, z)"
    return make(body, feeds, weights, opset=opset), feeds


@pytest.mark.parametrize("zero", [np.uint8(0), np.uint8(128), np.int8(-20), np.int8(0)])
@pytest.mark.parametrize(
    "movement",
    [
        "t = Transpose(q) g = Gather(t, i) m = Flatten(g)",
        "p = MaxPool<kernel_shape=[2,2], pads=[1,1,1,1]>(q) a, m = Split<axis=1>(p)",
        "r = Reshape(q, to) m = Concat<axis=0>(r, r)",
        "p = Pad(q, pads, z) m = Resize(p, , up)",
    ],
)
def test_codes_pass_through_data_movement_with_no_narrow_tensor_left(movement, zero):
    fixed = exactly("lower-qdq", *between_a_pair(movement, zero))
    assert "Cast" not in operators(fixed)
    assert ("QuantizeLinear" in operators(fixed)) == (zero == middle(zero.dtype))


def test_fp8_codes_pass_through_data_movement():
    model, feeds = between_a_pair("m = Transpose(q)", typed("FLOAT8E4M3FN", 0), opset=21)
    assert build_failure(exactly("lower-qdq", model, feeds), feeds) is None


def test_the_message_says_when_int8_is_lost():
    assert "loses INT8's speed" in messages(between_a_pair("m = Flatten(q)", np.uint8(0))[0])
    assert "loses" not in messages(between_a_pair("m = Flatten(q)", np.uint8(128))[0])


def embedding(dtype, zero):
    rng = np.random.default_rng(0)
    feeds = {"x": np.array([[3, 0, -1]])}
    weights = {"w": codes(rng, dtype, 50, 16), "s": scales(rng), "z": dtype(zero)}
    return make("g = Gather(w, x) y = DequantizeLinear(g, s, z)", feeds, weights), feeds


@pytest.mark.parametrize(("dtype", "zero"), [(np.uint8, 128), (np.uint8, 3), (np.int8, 0)])
def test_an_embedding_table_stays_one_byte_a_value(dtype, zero):
    model, feeds = embedding(dtype, zero)
    fixed = exactly("lower-qdq", model, feeds)
    assert sum(len(weight.raw_data) for weight in fixed.graph.initializer) < 50 * 16 + 32


def test_old_releases_get_an_explicit_axis_and_zero_point():
    rng = np.random.default_rng(0)
    feeds, weights = {"x": floats(rng, 3, 3)}, {"w": codes(rng, np.int8, 3, 3), "s": scales(rng, 3)}
    model = make("d = DequantizeLinear(w, s) y = MatMul(x, d)", feeds, weights)
    node = exactly("lower-qdq", model, feeds, target="8.5").graph.node[0]
    assert (len(node.input), node.attribute[0].name, node.attribute[0].i) == (3, "axis", 1)


def test_a_pair_in_a_branch_reads_codes_from_outside():
    feeds = {"x": floats(np.random.default_rng(0), 4), "c": np.array(True)}
    body = """
        q = QuantizeLinear(x, s, z)
        y = If(c) <then_branch = a () => (float[4] d) { d = DequantizeLinear(q, s, z) },
                   else_branch = b () => (float[4] e) { e = Neg(x) }>
    """
    exactly("lower-qdq", make(body, feeds, {"s": np.float32(0.02), "z": np.uint8(7)}), feeds)


def qdq_conv(operator="Conv"):
    rng = np.random.default_rng(0)
    feeds = {"x": floats(rng, 1, 8, 6, 6)}
    weights = {"s": scales(rng), "z": np.uint8(128), "w": codes(rng, np.int8, 8, 8, 3, 3)}
    weights |= {"ws": scales(rng, 8), "b": rng.integers(-500, 500, 8, np.int32)}
    body = f"""
        q = QuantizeLinear(x, s, z) d = DequantizeLinear(q, s, z)
        f = DequantizeLinear<axis={int(operator != "Conv")}>(w, ws)
        bias = DequantizeLinear<axis=0>(b, ws) y = {operator}(d, f, bias)
    """
    return make(body, feeds, weights), feeds


@pytest.mark.parametrize("operator", ["Conv", "ConvTranspose"])
def test_a_convolution_stays_int8_where_the_target_has_one(operator):
    model, feeds = qdq_conv(operator)
    assert "Max" in operators(exactly("lower-int8-conv", model, feeds))
    kept = operators(exactly("lower-qdq", model, feeds, target="rtx-1.7"))
    assert kept == ["QuantizeLinear", "DequantizeLinear", "DequantizeLinear", operator]


@given(SEEDS, st.lists(st.integers(1, 6), max_size=3), st.sampled_from([11, 13, 18]))
def test_dynamic_quantisation_is_exact(rng, shape, opset):
    x = floats(rng, *shape)
    x = np.asarray(pick(rng, x, x, abs(x), -abs(x), x * 0, np.rint(x * 255) / 2), np.float32)
    case = single("DynamicQuantizeLinear", {"x": x}, "x", "y,s,z", opset, dynamic=(0,))
    exactly("lower-dynamic-quantize", *case)


@given(SEEDS, BYTES, st.sampled_from([1, 5, 300, 1100]), st.sampled_from(["a", "ab", "abuv"]))
def test_matmul_integer_is_exact(rng, b_type, length, fed):
    a_shape = pick(rng, (length,), (3, length), (2, 3, length))
    b_shape = pick(rng, (length, 4), (2, length, 4))
    inputs = {"a": codes(rng, np.uint8, *a_shape), "b": codes(rng, b_type, *b_shape)}
    inputs["u"] = maybe(rng, codes(rng, np.uint8))
    inputs["v"] = maybe(rng, codes(rng, b_type, *pick(rng, (), (4,) * (len(b_shape) == 2))))
    opset, dynamic = pick(rng, 10, 13, 18), pick(rng, (), (0, 1, 2))
    exactly("lower-quantized-product", *single("MatMulInteger", inputs, fed, "y", opset, dynamic))


def large_sum(operator, fed, length=1501, dynamic=()):
    """Every product is near 255 * 255, so the sum is far beyond 2^24."""
    rng = np.random.default_rng(0)
    shapes = ((2, length), (length, 3))
    if operator == "ConvInteger":
        shapes = ((1, 2 * 91, 4, 4), (4, 91, 3, 3))
    inputs = {n: rng.integers(250, 256, s, np.uint8) for n, s in zip("ab", shapes, strict=True)}
    group = 2 if operator == "ConvInteger" else None
    return single(operator, inputs, fed, dynamic=dynamic, group=group)


@pytest.mark.parametrize(
    "case",
    [
        ("MatMulInteger", "a"),
        ("MatMulInteger", "ab"),
        ("MatMulInteger", "ab", 5001),
        ("MatMulInteger", "ab", 1024, (0, 1)),
        ("ConvInteger", "a"),
        ("ConvInteger", "ab"),
    ],
)
def test_a_sum_beyond_float32s_integers_is_exact(case):
    model, feeds = large_sum(*case)
    assert run(model, feeds)[0].min() > 2**25
    exactly("lower-quantized-product", model, feeds)


def test_a_kernel_too_large_to_sum_exactly_is_declined():
    inputs = {"a": np.ones((1, 1, 17, 17), np.uint8), "b": np.ones((1, 1, 17, 17), np.uint8)}
    (finding,) = rewrite(single("ConvInteger", inputs, "ab")[0]).findings
    assert "2^24" in finding.advice


def conv_operands(rng, x_type, w_type):
    rank, group = int(rng.integers(1, 4)), int(rng.integers(1, 3))
    settings = {"group": group, "pads": rng.integers(0, 2, 2 * rank).tolist()}
    settings |= {name: rng.integers(1, 3, rank).tolist() for name in ("strides", "dilations")}
    x, w = codes(rng, x_type, 2, 3 * group, *[5] * rank), codes(rng, w_type, 4, 3, *[2] * rank)
    return x, w, settings


@given(SEEDS, st.sampled_from(["x", "xwuv"]))
def test_conv_integer_is_exact(rng, fed):
    x, w, settings = conv_operands(rng, np.uint8, np.uint8)
    inputs = {"x": x, "w": w, **{name: maybe(rng, codes(rng, np.uint8)) for name in "uv"}}
    exactly(
        "lower-quantized-product", *single("ConvInteger", inputs, fed, dynamic=(0,), **settings)
    )


def qlinear(rng, x, w, symmetric):
    channels = pick(rng, (), (4,))
    x_zero, y_zero = (middle(x.dtype) if symmetric else codes(rng, x.dtype) for _ in range(2))
    w_zero = middle(w.dtype, *channels) if symmetric else np.full(channels, 9, w.dtype)
    inputs = {"x": x, "xs": scales(rng), "xz": x_zero}
    inputs |= {"w": w, "ws": scales(rng, *channels), "wz": w_zero}
    return inputs | {"ys": scales(rng) * 20, "yz": y_zero}


TYPE_PAIRS = st.sampled_from([(np.uint8, np.uint8), (np.uint8, np.int8), (np.int8, np.int8)])


@given(SEEDS, TYPE_PAIRS, st.booleans(), st.sampled_from(["rtx", "rtx-1.7"]))
def test_qlinear_conv(rng, types, symmetric, target):
    x, w, settings = conv_operands(rng, *types)
    inputs = qlinear(rng, x, w, symmetric)
    inputs["b"] = maybe(rng, rng.integers(-9000, 9000, 4, np.int32))
    operator, fed = "QLinearConv", pick(rng, ["x"], ["x"], list(inputs))
    if rng.integers(3) == 0:
        operator, settings["channels_last"] = "com.microsoft.QLinearConv", 1
        inputs["x"] = np.ascontiguousarray(np.moveaxis(x, 1, -1))
    case = single(operator, inputs, fed, at=pick(rng, 10, 13), **settings)
    exactly("lower-qlinear-product", *case, target=target)


@given(SEEDS, TYPE_PAIRS, st.booleans())
def test_qlinear_matmul(rng, types, symmetric):
    a = codes(rng, types[0], *pick(rng, (3, 20), (2, 3, 20)))
    inputs = qlinear(rng, a, codes(rng, types[1], 20, 4), symmetric)
    fed, opset = pick(rng, ["x"], ["x"], list(inputs)), pick(rng, 10, 21)
    exactly("lower-qlinear-product", *single("QLinearMatMul", inputs, fed, at=opset))


def dynamic_product():
    rng = np.random.default_rng(0)
    feeds = {"x": floats(rng, 2, 5, 1536)}
    body = """
        q, s, z = DynamicQuantizeLinear(x) m = MatMulInteger(q, w, z)
        f = Cast<to=1>(m) y = Mul(f, s)
    """
    return make(body, feeds, {"w": codes(rng, np.int8, 1536, 16)}, opset=11, dynamic=(1,)), feeds


def qlinear_chain():
    """Symmetric grids, so that real Q/DQ pairs surround what is computed in float."""
    rng = np.random.default_rng(0)
    feeds = {"x": floats(rng, 1, 8, 6, 6)}
    weights = {"s": scales(rng), "t": scales(rng) * 20, "z": np.int8(0)}
    weights |= {"w": codes(rng, np.int8, 8, 8, 3, 3), "v": codes(rng, np.int8, 4, 16)}
    body = """
        q = QuantizeLinear(x, s, z) c = QLinearConv(q, s, z, w, s, z, t, z)
        m = QLinearMatMul(c, t, z, v, s, z, t, z) y = DequantizeLinear(m, t, z)
    """
    return make(body, feeds, weights), feeds


REPRESENTATIVE = {
    "qlinear": qlinear_chain,
    "uint8-zero": lambda: between_a_pair("m = Transpose(q)", np.uint8(0)),
    "uint8-128": lambda: between_a_pair("m = MaxPool<kernel_shape=[2,2]>(q)", np.uint8(128)),
    "embedding": lambda: embedding(np.uint8, 3),
    "conv": qdq_conv,
    "dynamic": dynamic_product,
    "long-sum": lambda: large_sum("MatMulInteger", "ab", 1024, (0, 1)),
    "long-conv": lambda: large_sum("ConvInteger", "a"),
}


@pytest.mark.parametrize("name", REPRESENTATIVE)
def test_the_result_builds(name):
    model, feeds = REPRESENTATIVE[name]()
    assert build_failure(rewrite(model).proto, feeds) is None


@pytest.mark.gpu
@pytest.mark.parametrize("name", REPRESENTATIVE)
def test_an_engine_computes_the_same(name):
    if name == "dynamic" and installation().version.startswith("1.4"):
        pytest.xfail("TensorRT-RTX 1.4 builds this engine, and then cannot load it")
    if name == "long-sum" and installation().version.startswith("8.5"):
        pytest.xfail("TensorRT 8.5 computes a ReduceSum of INT32 in float32")
    model, feeds = REPRESENTATIVE[name]()
    expected, actual = run(model, feeds), run_engine(rewrite(model).proto, feeds)
    if name.startswith("long"):
        assert_same(expected, actual)
    else:
        assert error(expected[0], actual[0]) < 2e-3
