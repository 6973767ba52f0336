"""The rules that rearrange convolutions, products and layouts."""

import numpy as np
import onnx
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

import onnxfix
from tests.support import (
    assert_fixes,
    assert_same,
    draw,
    fired,
    named_engine,
    operators,
    parse,
    rewrite,
    run,
)


def with_weights(text, **shapes):
    model, rng = parse(text), np.random.default_rng(0)
    for name, shape in shapes.items():
        array = rng.normal(size=shape).astype("f4")
        model.graph.initializer.append(onnx.numpy_helper.from_array(array, name))
    return model


def image(*shape):
    return {"x": np.random.default_rng(1).normal(size=shape).astype("f4")}


def stem(kernel, strides, pads, channels=3, sizes="H,W", more=""):
    text = f"""g (float[N,{channels},{sizes}] x) => (float[N,8,?,?] y) {{
        y = Conv<strides={list(strides)}, pads={list(pads)}{more}>(x, w, b)
    }}"""
    return with_weights(text, w=(8, channels, *kernel), b=(8,))


def pairs(low, high):
    return st.tuples(st.integers(low, high), st.integers(low, high))


@given(pairs(4, 7), pairs(2, 4), pairs(0, 3), pairs(0, 3), pairs(7, 13), st.booleans())
def test_a_stride_moves_into_the_channels(kernel, strides, before, after, sizes, is_static):
    model = stem(
        kernel, strides, before + after, sizes="{},{}".format(*sizes) if is_static else "H,W"
    )
    assert_fixes("unstride-conv", model, image(2, 3, *sizes))


@pytest.mark.parametrize(
    "model",
    [
        stem((3, 3), (2, 2), [1] * 4),
        stem((7, 7), (2, 1), [3] * 4),
        stem((7, 7), (2, 2), [3] * 4, channels=8),
        stem((7, 7), (2, 2), [3] * 4, more=", dilations=[2,2]"),
    ],
)
def test_other_convolutions_keep_their_stride(model):
    assert "unstride-conv" not in fired(rewrite(model, "rtx"))


@pytest.mark.parametrize("target", ["8.5", "11", None])
def test_where_the_target_may_be_classic_only_patches_lose_their_stride(target):
    def fires(model):
        return "unstride-conv" in fired(onnxfix.apply(model, target=target, verify="none"))

    assert fires(stem((4, 4), (4, 4), [0] * 4))
    assert not fires(stem((7, 7), (2, 2), [3] * 4))


def head(nodes, columns=4097, **shapes):
    return with_weights(f"g (float[N,3] x) => (float[N,{columns}] y) {{ {nodes} }}", **shapes)


HEADS = [
    head("y = MatMul(x, w)", w=(3, 4097)),
    head("tied = Transpose(w) y = MatMul(x, tied)", w=(4097, 3)),
    head("y = Gemm<transB=1, beta=0.5>(x, w, b)", w=(4097, 3), b=(4097,)),
    head("y = Gemm(x, w, b)", w=(3, 4097), b=(1, 1)),
]


@pytest.mark.parametrize("model", HEADS)
def test_an_odd_vocabulary_is_padded_in_its_weights(model):
    assert_fixes("align-product", model, image(2, 3))
    fixed = rewrite(model, "rtx").proto
    assert "Pad" not in operators(fixed)
    assert any(4104 in weight.dims for weight in fixed.graph.initializer)


def test_a_narrow_layer_is_not_padded():
    assert "align-product" not in fired(rewrite(head("y = MatMul(x, w)", 10, w=(3, 10)), "rtx"))


def normed(gain=(4, 1, 1), bias=", b", outputs="", activation="Relu"):
    text = f"""g (float[N,4,4,4] x) => (float[N,4,4,4] y{outputs}) {{
        c = Conv<pads=[1,1,1,1]>(x, w{bias}) m = Mul(g, c) a = Add(m, o)
        r = {activation}(a) y = Conv<pads=[1,1,1,1]>(r, w)
    }}"""
    return with_weights(text, w=(4, 4, 3, 3), b=(4,), g=gain, o=(1, 4, 1, 1))


@pytest.mark.parametrize("model", [normed(), normed(bias=""), normed(gain=())])
def test_a_batch_norm_is_folded(model):
    assert_fixes("fold-conv-scale", model, image(2, 4, 4, 4))
    assert operators(rewrite(model, "rtx").proto) == ["Conv", "Relu", "Conv"]


@pytest.mark.parametrize(
    "model", [normed(gain=(4, 1)), normed(outputs=", float[N,4,4,4] c"), normed(activation="Tanh")]
)
def test_a_scale_of_rows_or_in_another_place_is_not(model):
    assert "fold-conv-scale" not in fired(rewrite(model, "rtx"))


@pytest.mark.parametrize(("join", "folds"), [("Add(x, m)", True), ("Mul(x, m)", False)])
def test_a_layer_scale_is_folded_before_a_residual_sum(join, folds):
    text = f"""g (float[N,4,4,4] x) => (float[N,4,4,4] y) {{
        [project] c = Conv(x, w, b) m = Mul(c, g) y = {join} }}"""
    model, feeds = with_weights(text, w=(4, 4, 1, 1), b=(4,), g=(4, 1, 1)), image(2, 4, 4, 4)
    fixed = rewrite(model, "rtx").proto
    assert (operators(fixed) == ["Conv", "Add"]) == folds and fixed.graph.node[0].name == "project"
    assert_same(run(model, feeds), run(fixed, feeds))


def idle(nodes, columns=2):
    text = f"""g (float[N,3] x) => (float[N,2] y)
    <float[2] zeros = {{0, 0}}, float[1,2] ones = {{1, 1}}> {{ h = MatMul(x, w) {nodes} }}"""
    return with_weights(text, w=(3, columns))


def test_a_gain_of_ones_and_a_bias_of_zeros_go():
    model = idle("m = Mul(ones, h) a = Add(m, zeros) y = Tanh(a)")
    assert_fixes("drop-idle-arithmetic", model, image(2, 3))
    assert operators(rewrite(model, "rtx").proto) == ["MatMul", "Tanh"]
    assert "drop-idle-arithmetic" not in fired(rewrite(model, "8.5"))


@pytest.mark.parametrize(
    "model",
    [
        idle("y = Add(h, zeros)", columns=1),
        idle("y = Mul(h, zeros)"),
        idle("z = Mul(h, zeros) a = Add(z, zeros) y = Reciprocal(a)"),
    ],
    ids=["broadcasts", "not-neutral", "sign-of-zero"],
)
def test_arithmetic_that_does_something_stays(model):
    assert "drop-idle-arithmetic" not in fired(rewrite(model, "rtx"))


IN, OUT = "Transpose<perm=[0,3,1,2]>", "Transpose<perm=[0,2,3,1]>"


def channels_last(outputs=""):
    text = f"""g (float[N,4,6,6] x) => (float[N,8,7,8] y{outputs})
    <int64[8] pads = {{0,0,1,0,0,1,1,0}}, float low = {{0}}, float high = {{6}}> {{
        first = Conv(x, w)
        a = {OUT}(first)
        shifted = Add(a, b)
        active = Clip(shifted, low, high)
        again = {IN}(active)
        second = Conv(again, w)
        c = {OUT}(second)
        mean = ReduceMean<axes=[1,-2]>(c)
        gated = Mul(active, mean)
        left, right = Split<axis=3>(gated)
        joined = Concat<axis=-1>(right, left, c)
        padded = Pad(joined, pads, high)
        y = {IN}(padded)
    }}"""
    return with_weights(text, w=(4, 4, 1, 1), b=(4,))


@pytest.mark.parametrize(("outputs", "left"), [("", 0), (", float[N,6,6,4] gated", 1)])
def test_transposes_cancel_round_a_residual_block(outputs, left):
    model = channels_last(outputs)
    assert_fixes("cancel-transposes", model, image(2, 4, 6, 6))
    assert operators(rewrite(model, "rtx").proto).count("Transpose") == left


ORDERS = ([1, 0, 2], [1, 2, 0], [2, 0, 1])
STEPS = ["Mul({}, {})", "Tanh({})", *(f"Transpose<perm={order}>({{}})" for order in ORDERS)]
STEPS.append("Conv({}, w)")
# A group that pays also reads a Transpose of another order, which an inverse one reads too.
FOREIGN_ENTRY = [(2, 0, 0), (3, 1, 0), (0, 0, 1), (4, 2, 0), (4, 1, 0), (4, 2, 0)]


@given(st.lists(st.tuples(st.sampled_from(STEPS), pairs(0, 3)), min_size=4, max_size=14))
@example([(STEPS[2], (0, 0)), (STEPS[0], (0, 1))] * 4)
@example([(STEPS[n], (a, b)) for n, a, b in FOREIGN_ENTRY])
def test_any_tangle_of_transposes_keeps_its_results_and_gains_none(steps):
    nodes = [
        f"t{n + 1} = " + step.format(*(f"t{max(n - back, 0)}" for back in backs))
        for n, (step, backs) in enumerate(steps)
    ]
    ends = ", ".join(f"float[3,3,3] t{len(steps) - back}" for back in range(3))
    text = f"g (float[3,3,3] x) => ({ends}) {{ t0 = Conv(x, w) {' '.join(nodes)} }}"
    model = with_weights(text, w=(3, 3, 1))
    fixed, feeds = rewrite(model, "rtx").proto, draw(model)
    assert_same(run(model, feeds), run(fixed, feeds))
    assert operators(fixed).count("Transpose") <= operators(model).count("Transpose")


@pytest.mark.parametrize(
    "nodes",
    [f"c = Conv(x, w) a = {OUT}(c) y = Relu(a)", f"a = {OUT}(x) r = Relu(a) y = {IN}(r)"],
    ids=["would only move", "no convolution"],
)
def test_other_transposes_stay(nodes):
    model = with_weights(
        f"g (float[3,3,3,3] x) => (float[3,3,3,3] y) {{ {nodes} }}", w=(3, 3, 1, 1)
    )
    assert "cancel-transposes" not in fired(rewrite(model, "rtx"))


@pytest.mark.gpu
@pytest.mark.parametrize("precision", [None, "fp16"])
@pytest.mark.parametrize(
    "model",
    [stem((7, 7), (2, 2), [3] * 4), stem((14, 14), (14, 14), [0] * 4), HEADS[2], channels_last()],
    ids=["stem", "patches", "head", "layout"],
)
def test_the_engine_matches_at_several_sizes(model, precision):
    samples = [draw(model, 0, size) for size in (15, 28, 33)]
    options = {"precision": precision, "ignore": ["engine-time"], "verify": "run"}
    result = onnxfix.apply(model, inputs=samples, **options, **named_engine())
    assert (result.exit_code, result.verification.level, result.undone) == (0, "run", []), result
