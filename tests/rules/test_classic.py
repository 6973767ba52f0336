"""What classic TensorRT refuses or gets wrong, over the whole kind of each fault."""

import numpy as np
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from tests.rules.tensors import assert_engine_matches, few_values, model_of, seeds, shapes
from tests.support import assert_fixes, at_opset, draw, fired, operators, parse, rewrite, run

ENDS = st.integers(-5, 5)


@given(shapes(), ENDS, st.none() | ENDS, st.booleans())
def test_part_of_a_shape(shape, start, end, dynamic):
    assume(start or end is not None)
    feeds, ending = {"x": np.zeros(shape, "f4")}, "" if end is None else f", end={end}"
    model = model_of(17, f"y = Shape<start={start}{ending}>(x)", feeds, dynamic=dynamic)
    assert_fixes("lower-shape-range", model, feeds, target="8.5")


@given(seeds, shapes(4, 5), st.sampled_from(["bool", "float32", "int64"]), ENDS, st.booleans())
def test_trilu(rng, shape, dtype, diagonal, upper):
    feeds = {"x": few_values(rng, shape, dtype, [-np.inf, np.nan])}
    body = f"y = Trilu<upper={int(upper)}>(x, k)"
    model = model_of(17, body, feeds, constants={"k": diagonal}, dynamic=True)
    assert_fixes("lower-trilu", model, feeds, target="8.5")


@given(seeds, shapes(2, 4), st.integers(0, 1))
def test_reverse_sequence(rng, shape, time):
    lengths = rng.integers(1, shape[time], shape[1 - time], endpoint=True)
    feeds = {"x": rng.normal(size=shape).astype("f4"), "n": lengths}
    body = f"y = ReverseSequence<time_axis={time}, batch_axis={1 - time}>(x, n)"
    model = model_of(17, body, feeds, dynamic=True)
    assert_fixes("lower-reverse-sequence", model, feeds, target="8.5")


@given(seeds, st.integers(1, 3), st.integers(2, 4), st.booleans(), st.booleans())
def test_nms_keeps_negative_scores_and_the_order_of_classes(rng, batch, classes, cut, dynamic):
    corners = np.sort(rng.random((batch, 12, 2, 2)), axis=2).reshape(batch, 12, 4)
    feeds = {"b": corners.astype("f4"), "s": rng.normal(size=(batch, classes, 12)).astype("f4")}
    body = f"y = NonMaxSuppression(b, s, most, overlap{', overlap' * cut})"
    constants = {"most": [5], "overlap": np.float32([0.2])}
    model = model_of(17, body, feeds, constants=constants, dynamic=dynamic)
    assert_fixes("order-nms", model, feeds, target="10")


@pytest.mark.parametrize(("batch", "count"), [(0, 6), (2, 0)])
def test_nms_of_no_boxes(batch, count):
    model = parse("""g (float[B,N,4] b, float[B,3,N] s) => (int64[K,3] y) <int64[1] most = {5}> {
        y = NonMaxSuppression(b, s, most) }""")
    feeds = {"b": np.zeros((batch, count, 4), "f4"), "s": np.zeros((batch, 3, count), "f4")}
    assert_fixes("order-nms", model, feeds, target="10")


@given(seeds, shapes(1, 2, 3, 6), st.integers(1, 3), st.booleans())
def test_top_k_of_integers_that_a_float_cannot_tell_apart(rng, shape, k, largest):
    feeds = {"x": few_values(rng, shape, "int32")}
    body = f"y, i = TopK<largest={int(largest)}>(x, k)"
    model = model_of(17, body, feeds, ("y", "i"), {"k": [k]})
    assert_fixes("lower-topk", model, feeds, target="8.5")


def top_k_of_infinities(largest):
    feeds = {"x": few_values(np.random.default_rng(0), (2, 9), "float32", [-np.inf, np.inf] * 2)}
    feeds["k"] = np.int64([9])
    return model_of(17, f"y, i = TopK<largest={largest}>(x, k)", feeds, ("y", "i")), feeds


@pytest.mark.parametrize("largest", [0, 1])
def test_top_k_reaches_the_infinities(largest):
    assert_fixes("lower-topk", *top_k_of_infinities(largest), target="8.5")


@pytest.mark.gpu("8.5")
@pytest.mark.parametrize("largest", [0, 1])
def test_top_k_reaches_the_infinities_on_an_engine(largest):
    assert_engine_matches(*top_k_of_infinities(largest))


def indexed_mask(rest, outputs, shape="N,4"):
    return parse(f"""g (int64[{shape}] mask) => ({outputs})
        <int64[3] at = {{0, 5, -1}}, int64[1] flat = {{-1}}> {{
        seen = Cast<to=9>(mask) column = Flatten<axis=2>(seen) picked = Gather(column, at)
        {rest} }}""")


@pytest.mark.parametrize(
    ("rest", "outputs"),
    [
        ("row = Reshape(picked, flat) y = Cast<to=1>(row)", "float[3] y"),
        ("y = Reshape(picked, flat) n = Shape(column)", "bool[3] y, int64[2] n, bool[3,1] picked"),
        ("y = And(picked, picked) z = Not(column)", "bool[3,1] y, bool[M,1] z, bool[N,4] seen"),
        ("y = Cast<to=9>(picked)", "bool[3,1] y, bool[M,1] column"),
    ],
)
def test_a_mask_is_indexed_before_it_becomes_bool(rest, outputs):
    model, feeds = indexed_mask(rest, outputs), {"mask": np.int64([[7, 0, 1, 1], [1, 0, 0, -2]])}
    fixed = assert_fixes("delay-bool-cast", model, feeds, target="8.5")
    assert next(node for node in fixed.graph.node if node.op_type == "Flatten").input == ["mask"]
    assert fixed.graph.output == model.graph.output


@pytest.mark.parametrize(("shape", "target"), [("2,4", "8.5"), ("N,S", "8.5"), ("N,4", "10")])
def test_other_masks_are_left_alone(shape, target):
    model = indexed_mask("y = Not(picked)", "bool[3,1] y", shape)
    assert "delay-bool-cast" not in fired(rewrite(model, target))


def test_only_8_5_cannot_pin_the_depth_of_a_one_hot():
    model = parse("""g (int64[3] i, int64 depth) => (float[3,K] y) <float[2] values = {0, 1}> {
        y = OneHot(i, depth, values) }""")
    feeds = {"i": np.int64([0, 3, -1]), "depth": np.array(4)}
    assert_fixes("lower-onehot", model, feeds, target="8.5")
    assert "lower-onehot" not in fired(rewrite(model, "10"))


@given(seeds)
def test_mod_of_large_integers(rng):
    feeds = {"x": rng.integers(-(2**30), 2**30, 16, "i4"), "d": np.int32([7, -7, 2**25, -1] * 4)}
    assert_fixes("lower-mod", model_of(17, "y = Mod(x, d)", feeds), feeds, target="8.5")


@pytest.mark.parametrize("pads", [[-4, 2], [2, -4], [-1, 3], [-1, -1]])
def test_a_negative_pad_may_reach_into_the_padding_at_the_other_end(pads):
    feeds = {"x": np.float32([1, 2, 3])}
    model = model_of(17, "y = Pad(x, p, v)", feeds, constants={"p": pads, "v": np.float32(9)})
    assert_fixes("lower-pad", model, feeds, target="8.5")


@pytest.mark.parametrize("body", ["Min(r, x)", "Max(x, r)", "Relu(r)", "Clip(r, low)"])
def test_nan_is_tested_before_it_is_dropped(body):
    feeds = {"x": np.float32([-1, 0, 4, np.nan])}
    constants = {"low": np.float32(1)}
    model = model_of(17, f"r = Sqrt(x) m = {body} y = IsNaN(m)", feeds, constants=constants)
    fixed = assert_fixes("keep-nan", model, feeds, target="8.5")
    assert body.partition("(")[0] not in operators(fixed)


@pytest.mark.parametrize("target", ["8.5", "8.6"])
def test_a_size_from_a_float_input_is_a_finding(target):
    model = parse("""g (float[1,1,4,4] x, float[4] size) => (float[1,1,H,W] y) {
        s = Cast<to=7>(size) y = Resize(x, , , s) }""")
    cure, found = rewrite(model, target).findings
    assert found.blocks_build and "integer input" in found.advice
    assert (cure.rule, cure.fix) == ("integer-size-inputs", "unsafe")


def test_a_size_from_the_shape_of_a_float_input_is_none():
    model = parse("""g (float[N] x) => (float[K] y) <float zero = {0}, float one = {1}> {
        n = Size(x) f = Cast<to=1>(n) y = Range(zero, f, one) }""")
    assert not rewrite(model, "8.5").findings


def test_axes_that_an_old_parser_overlooks_are_an_error_while_the_opset_stays():
    model = at_opset(
        18, "g (float[2,3] x) => (float[2,1] y) <int64[1] a = {1}> { y = ReduceMax(x, a) }"
    )
    assert rewrite(model, "8.5").ok
    assert not rewrite(model, "8.5", ignore=["lower-opset"]).ok


def test_int8_is_isolated_from_an_elementwise_layer_and_not_from_a_convolution():
    text = """g (int8[1,1,2,2] x) => (float[1,1,2,2] y) <float s = {0.5}, int8 z = {0},
        float[1,1,1,1] w = {2}> { d = DequantizeLinear(x, s, z) y = OPERATOR(d, w) }"""
    assert_fixes("isolate-int8", parse(text.replace("OPERATOR", "Min")), target="8.5")
    assert "isolate-int8" not in fired(rewrite(parse(text.replace("OPERATOR", "Conv")), "8.5"))


@pytest.mark.parametrize("shape", [(2, 3, 4), (0, 3, 4), (2, 0, 4), (2, 3, 0)])
def test_an_isolated_tensor_may_be_empty(shape):
    text = """g (int8[A,B,C] x) => (float[A,B,C] y) <float s = {0.5}, int8 z = {0}> {
        d = DequantizeLinear(x, s, z) y = Neg(d) }"""
    assert_fixes("isolate-int8", at_opset(13, text), {"x": np.ones(shape, "i1")}, target="8.5")


def test_a_dequantised_tensor_is_isolated_from_a_cast_to_fp16():
    model = at_opset(
        19,
        """g (float16[2,4] x) => (float16[2,4] y) <float16 s = {11878},
        int8 z = {0}> { q = QuantizeLinear(x, s, z) y = DequantizeLinear(q, s, z) }""",
    )
    assert_fixes("isolate-int8", model, target="8.5", tolerance=1e-3)


def tfidf(mode="TF", lengths=(1, 3), skips=2, columns=(4, 0, 1, 6, 3), shape="[N,C]", more=""):
    return parse(f"""g (int64{shape} x) => (float{shape.replace("C", "K")} y) {{
        y = TfIdfVectorizer<mode="{mode}", min_gram_length={lengths[0]}, max_skip_count={skips},
            max_gram_length={lengths[1]}, pool_int64s=[0,2, 0,1,1,1, 2,0,1], ngram_counts=[0,2,6],
            ngram_indexes={list(columns)}{more}>(x) }}""")


@given(
    st.sampled_from(["TF", "IDF", "TFIDF"]),
    st.sampled_from([(1, 1), (1, 3), (2, 2), (2, 3)]),
    st.integers(0, 3),
    st.sampled_from(["[C]", "[N,C]"]),
    st.booleans(),
)
def test_n_grams_are_counted_in_texts_of_any_length(mode, lengths, skips, shape, weighted):
    weights = {"columns": range(5), "more": ", weights=[0.5,2.0,3.0,4.0,5.0]"} if weighted else {}
    model = tfidf(mode, lengths, skips, shape=shape, **weights)
    assert_fixes("lower-tfidf", model, *(draw(model, size, size) for size in (1, 2, 5, 12)))


def test_an_id_that_the_input_cannot_hold_matches_no_token():
    model = parse("""g (int32[3] x) => (float[2] y) {
        y = TfIdfVectorizer<mode="TF", min_gram_length=1, max_gram_length=1, max_skip_count=0,
            pool_int64s=[4294967297,2], ngram_counts=[0], ngram_indexes=[0,1]>(x) }""")
    assert_fixes("lower-tfidf", model, {"x": np.int32([1, 2, 1])})


def test_weights_in_another_order_than_the_columns_are_declined():
    (found,) = rewrite(tfidf("IDF", more=", weights=[1.0,2.0,3.0,4.0,5.0]")).findings
    assert "order of its weights" in found.advice


@pytest.mark.gpu
def test_n_grams_on_an_engine():
    feeds = draw(tfidf(), dynamic=12)
    assert run(tfidf(), feeds)[0].any()
    assert_engine_matches(tfidf(), feeds)
