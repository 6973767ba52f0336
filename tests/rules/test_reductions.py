import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from onnxfix.graph.traits import REDUCTIONS, TRANSFORMING_REDUCTIONS
from tests.rules.tensors import (
    assert_engine_matches,
    axis_of,
    few_values,
    model_of,
    seeds,
    shapes,
)
from tests.support import assert_fixes, at_opset, build_failure, fired, parse, rewrite, run


@given(seeds, shapes(), st.sampled_from([9, 11, 13, 21]), st.booleans(), st.data())
def test_logsoftmax(rng, shape, opset, dynamic, data):
    feeds = {"x": few_values(rng, shape, "float32", [-200, 1e4, -1e30])}
    body = f"y = LogSoftmax<axis={data.draw(axis_of(shape))}>(x)"
    model = model_of(opset, body, feeds, dynamic=dynamic)
    assert_fixes("lower-logsoftmax", model, feeds, {"x": rng.normal(size=shape).astype("float32")})


def wide_logits():
    feeds = {"x": np.float32([[0, 0, -200], [4, 4, 4], [0, -np.inf, -np.inf]])}
    return model_of(13, "y = LogSoftmax(x)", feeds), feeds


def test_logsoftmax_of_masked_logits():
    assert_fixes("lower-logsoftmax", *wide_logits())


@pytest.mark.gpu
def test_logsoftmax_stays_finite_on_an_engine():
    assert_engine_matches(*wide_logits())


@given(seeds, shapes(), st.integers(0, 1), st.booleans(), st.data())
def test_logsumexp(rng, shape, keepdims, dynamic, data):
    axis = data.draw(st.none() | axis_of(shape))
    feeds = {"x": few_values(rng, shape, "float32", [-200, 500, -np.inf])}
    axes = "" if axis is None else f", axes=[{axis}]"
    model = model_of(
        13, f"y = ReduceLogSumExp<keepdims={keepdims}{axes}>(x)", feeds, dynamic=dynamic
    )
    assert_fixes("lower-logsumexp", model, feeds, target="8.6")


@given(seeds, st.integers(1, 9), st.sampled_from([0, -1]), st.booleans())
def test_vector_softmax(rng, size, axis, dynamic):
    feeds = {"x": rng.normal(size=size).astype("float32")}
    model = model_of(13, f"y = Softmax<axis={axis}>(x)", feeds, dynamic=dynamic)
    assert_fixes("lower-vector-softmax", model, feeds)


@given(seeds, shapes(), st.sampled_from(["ReduceMax", "ReduceMin"]), st.integers(0, 1), st.data())
def test_bool_reduction(rng, shape, operator, keepdims, data):
    axes = {"axes": np.array(data.draw(st.lists(axis_of(shape), max_size=1)), "int64")}
    feeds = {"x": rng.random(shape) < 0.5}
    body = f"y = {operator}<keepdims={keepdims}>(x, axes)"
    model = model_of(20, body, feeds, constants=axes, dynamic=data.draw(st.booleans()))
    assert_fixes("lower-bool-reduction", model, feeds)


@pytest.mark.parametrize(("operator", "answer"), [("ReduceMax", False), ("ReduceMin", True)])
def test_bool_reduction_of_an_empty_set(operator, answer):
    model = at_opset(20, f"g (bool[N] x) => (bool[1] y) {{ y = {operator}(x) }}")
    assert run(rewrite(model).proto, {"x": np.zeros(0, bool)})[0].tolist() == [answer]


@given(seeds, shapes(), st.sampled_from(sorted(TRANSFORMING_REDUCTIONS)), st.booleans())
def test_reduction_over_no_axes(rng, shape, operator, has_axes):
    feeds = {"x": few_values(rng, shape, "float32", [np.inf])}
    body = f"y = {operator}<noop_with_empty_axes=1>({'x, axes' if has_axes else 'x'})"
    model = model_of(18, body, feeds, constants={"axes": np.zeros(0, "int64")})
    assert_fixes("lower-trivial-reduction", model, feeds)


@pytest.mark.parametrize("operator", sorted(REDUCTIONS))
def test_reduction_of_a_scalar(operator):
    model = at_opset(18, f"g (float x) => (float y) {{ y = {operator}(x) }}")
    samples = ({"x": np.array(value, "float32")} for value in (-2, 3))
    assert build_failure(assert_fixes("lower-trivial-reduction", model, *samples)) is None


def cumprod(x, axis, exclusive=0, reverse=0, dynamic=False):
    body = f"y = CumProd<exclusive={exclusive}, reverse={reverse}>(x, axis)"
    return model_of(26, body, {"x": x}, constants={"axis": axis}, dynamic=dynamic), {"x": x}


@given(
    seeds,
    shapes(largest=9),
    st.sampled_from(["float32", "int32", "int64"]),
    st.tuples(st.integers(0, 1), st.integers(0, 1), st.booleans()),
    st.data(),
)
def test_cumprod(rng, shape, dtype, options, data):
    x = rng.choice([-9, -1, 0, 2, 7, 7], shape).astype(dtype)
    assert_fixes("lower-cumprod", *cumprod(x, data.draw(axis_of(shape)), *options))


def test_a_dynamic_cumprod_builds():
    model, feeds = cumprod(np.full((2, 9), 1.5, "float32"), 1, 1, 1, dynamic=True)
    assert build_failure(rewrite(model).proto, feeds) is None


def test_a_long_logsumexp_in_fp16_sums_in_fp32():
    text = "g (float16[SIZE] x) => (float16[1] y) { y = ReduceLogSumExp(x) }"
    assert_fixes("lower-logsumexp", parse(text.replace("SIZE", "70000")), tolerance=2e-3)
    assert "lower-logsumexp" not in fired(rewrite(parse(text.replace("SIZE", "64"))))
