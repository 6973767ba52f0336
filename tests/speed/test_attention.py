"""The NaN guard and repeated masks."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import onnxfix
from tests.support import ENGINE, assert_fixes, fired, operators, parse, rewrite, run

POSITIONS = """
    sizes = Shape(k)
    length = Gather(sizes, two)
    count = Range(nought, length, one)
    keys = Unsqueeze(count, key_axes)
    queries = Unsqueeze(count, query_axes)
    kept = Unsqueeze(tokens, middle)
"""
CAUSAL = "earlier = LessOrEqual(keys, queries) sees = And(earlier, kept) "
EVERY_ROW = "rows = GreaterOrEqual(queries, nought) sees = And(rows, kept) "
CHOSEN = "mask = Where(sees, zero, hidden) masked = Add(scores, mask)"
MASKS = {
    "causal": CAUSAL + CHOSEN,
    "padding": EVERY_ROW + CHOSEN,
    "window": "near = Equal(keys, queries) sees = And(near, kept) " + CHOSEN,
    "filled": CAUSAL + "blind = Not(sees) masked = Where(blind, hidden, scores)",
    "logarithm": "ones = Cast<to=1>(kept) mask = Log(ones) masked = Add(mask, scores)",
    "two": """earlier = LessOrEqual(keys, queries) mask = Where(earlier, zero, hidden)
        part = Add(scores, mask) masked = Where(kept, part, hidden)""",
    "before the scale": CAUSAL + "part = Where(sees, scores, hidden) masked = Mul(part, half)",
}


def attention(mask, hidden="-inf", width=8, outputs="", guard="zero"):
    tensor = f"float[N,2,T,{width}]"
    return parse(f"""
        g ({tensor} q, {tensor} k, {tensor} v, bool[N,T] tokens) => ({tensor} y{outputs})
        <float zero = {{0}}, float half = {{0.5}}, float hidden = {{{hidden}}},
         int64 nought = {{0}}, int64 one = {{1}}, int64 two = {{2}}, int64[2] middle = {{1, 2}},
         int64[3] key_axes = {{0, 1, 2}}, int64[3] query_axes = {{0, 1, 3}}> {{
            {POSITIONS}
            turned = Transpose<perm=[0,1,3,2]>(k)
            products = MatMul(k, turned)
            scores = Mul(products, half)
            {mask}
            weights = Softmax(masked)
            undefined = IsNaN(weights)
            guarded = Where(undefined, {guard}, weights)
            mixed = MatMul(guarded, v)
            y = Add(mixed, q)
        }}
    """)


def sample(tokens, width=8):
    tokens, rng = np.array(tokens, bool), np.random.default_rng(0)
    shape = (len(tokens), 2, tokens.shape[1], width)
    feeds = {name: rng.normal(size=shape).astype("f4") for name in "qkv"}
    return feeds | {"k": feeds["k"] / np.float32(width**0.25), "tokens": tokens}


def reads_softmax(model):
    (weights,) = (node.output[0] for node in model.graph.node if node.op_type == "Softmax")
    return [node.op_type for node in model.graph.node if weights in node.input]


PADDINGS = st.integers(1, 5).flatmap(
    lambda n: st.lists(st.lists(st.booleans(), min_size=n, max_size=n), min_size=1, max_size=3)
)


# The rules prepare for FP16, and nothing is rounded, so results can be compared exactly.
FOR_FP16 = {"precision": "fp16", "keep_fp32": ["*"]}


@pytest.mark.parametrize("options", [{}, FOR_FP16], ids=["fp32", "fp16"])
@pytest.mark.parametrize("form", MASKS)
def test_rows_that_see_nothing_stay_zero_without_the_guard(form, options):
    model = attention(MASKS[form])
    fixed = rewrite(model, "rtx", **options).proto
    assert reads_softmax(model) == ["IsNaN", "Where"] and reads_softmax(fixed) == ["MatMul"]

    @given(PADDINGS)
    def matches(tokens):
        feeds = sample([*tokens, [False] * len(tokens[0])])
        np.testing.assert_allclose(run(fixed, feeds)[0], run(model, feeds)[0], atol=1e-5)

    matches()


@pytest.mark.parametrize("mask", [MASKS["causal"], "masked = Identity(scores)"])
def test_a_guard_that_nothing_can_trigger_leaves_no_trace(mask):
    model = attention(mask, hidden="-3.4e38")
    result = rewrite(model, "rtx")
    assert not {"IsNaN", "ReduceMax", "ReduceMin"} & set(operators(result.proto))
    assert_fixes("drop-nan-guard", model, sample([[0, 0, 0], [0, 1, 1]]))


def test_a_causal_mask_is_not_read_a_second_time():
    found = operators(rewrite(attention(MASKS["causal"]), "rtx", **FOR_FP16).proto)
    assert "ReduceMin" in found and "ReduceMax" not in found


@pytest.mark.parametrize("form", MASKS)
def test_in_fp32_the_mask_stays_as_it_is_and_gets_no_other_reader(form):
    result = rewrite(attention(MASKS[form]), "rtx")
    assert "narrow-mask" not in fired(result)
    assert not {"ReduceMax", "ReduceMin"} & set(operators(result.proto))


@pytest.mark.parametrize(("target", "fires"), [("8.5", False), ("8.6", False), ("10", True)])
def test_tensorrt_8_keeps_the_guard_and_the_mask(target, fires):
    rules = fired(rewrite(attention(MASKS["padding"]), target, precision="fp16"))
    assert ("drop-nan-guard" in rules, "narrow-mask" in rules) == (fires, fires)


@pytest.mark.parametrize("changes", [{"outputs": ", float[N,2,T,T] guarded"}, {"guard": "half"}])
def test_a_guard_that_does_more_stays(changes):
    assert "drop-nan-guard" not in fired(rewrite(attention(MASKS["causal"], **changes), "rtx"))


def test_only_a_mask_whose_rows_are_alike_is_narrowed():
    feeds = sample([[0, 1, 1], [0, 0, 0]])
    assert_fixes("narrow-mask", attention(MASKS["padding"]), feeds, **FOR_FP16)
    assert "narrow-mask" not in fired(rewrite(attention(MASKS["causal"]), "rtx", **FOR_FP16))
    from_one = MASKS["padding"].replace("(queries, nought)", "(queries, one)")
    assert "narrow-mask" not in fired(rewrite(attention(from_one), "rtx", **FOR_FP16))


def test_a_mask_that_hides_nothing_goes():
    model = attention("sees = GreaterOrEqual(queries, nought) " + CHOSEN)
    assert_fixes("narrow-mask", model, sample([[1, 1, 1]]), **FOR_FP16)
    assert "Where" not in operators(rewrite(model, "rtx", **FOR_FP16).proto)


def test_check_only_warns():
    half = rewrite(attention(MASKS["padding"], "-1e4"), "rtx", precision="fp16", ignore=["speed"])
    result = onnxfix.check(half.proto, target="rtx", select=["speed"])
    assert {(f.rule, f.severity) for f in result.findings} == {
        ("narrow-mask", "warning"),
        ("drop-nan-guard", "warning"),
    }
    assert result.exit_code == 0


LEFT_PADDED = np.arange(256) >= np.array([[0], [150], [256]])


@pytest.mark.gpu("10+, rtx")
@pytest.mark.parametrize("precision", [None, "fp16"])
@pytest.mark.parametrize("form", ["causal", "padding", "window"])
def test_the_fused_kernel_is_right_on_padded_rows(form, precision):
    model, feeds = attention(MASKS[form], width=64), sample(LEFT_PADDED, 64)
    result = onnxfix.apply(model, inputs=[feeds], precision=precision, verify="run", **ENGINE)
    assert (result.exit_code, result.verification.level) == (0, "run"), result
    assert result.timing.after > 0
