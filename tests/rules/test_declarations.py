"""What a model only declares is used last, and then with a warning."""

import numpy as np
import pytest

import onnxfix
from onnxfix.graph import constant, dims
from onnxfix.graph.dimensions import sizes_of
from onnxfix.graph.io.load import from_proto
from tests.support import assert_same, fired, parse, rewrite, run

# The If is refused unless its condition is known, which takes the two sizes to be equal.
SAME_LENGTH = """
    g (float[{},3] a, float[{},3] b) => (float[] y) <int64[1] first = {{0}}> {{
        s = Shape(a) t = Shape(b) n = Gather(s, first) m = Gather(t, first) same = Equal(n, m)
        y = If(same) <
            then_branch = p () => (float[] u) {{ u = Add(a, b) }},
            else_branch = q () => (float[] v) {{ v = ReduceSum<keepdims=0>(a, first) }}>
    }}"""
RESHAPED = """
    g (float[N] x, int64[R] shape) => (int64[] y) <float[A,B] r> {
        r = Reshape(x, shape) y = NonZero(r) }"""


def assumed(result):
    return [finding.message for finding in result.findings if finding.rule == "declared-shapes"]


@pytest.mark.parametrize("name", ['"?"', '"-1"', "?", "N"])
def test_two_axes_are_never_proved_equal_by_their_names(name):
    text = f"g (float[{name}] a, float[{name}] b) => (float[] y) {{ c = Neg(a) y = Add(c, b) }}"
    graph = from_proto(parse(text)).graph
    a, b, c, y = map(sizes_of, (*graph.inputs, graph[0].outputs[0], graph.outputs[0]))
    assert a == c and None not in a
    assert a != b and y not in (a, b)


def test_a_shared_name_is_relied_on_only_with_a_warning():
    model = parse(SAME_LENGTH.format("N", "N"))
    result = onnxfix.apply(model, target="10")
    assert result.ok and "fold-if" in fired(result)
    assert assumed(result) == [
        "the rewrites assume that input axes that share a name have one size ('N')"
    ]
    assert assumed(onnxfix.check(model, target="10")) == assumed(result)
    assert "fold-if" not in fired(rewrite(model, "10", ignore=["declared-shapes"]))


@pytest.mark.parametrize("names", [("N", "M"), ('"?"', '"?"'), ('"-1"', '"-1"')])
def test_other_names_are_not_relied_on_at_all(names):
    result = rewrite(parse(SAME_LENGTH.format(*names)), "10")
    assert "fold-if" not in fired(result) and not assumed(result)


def test_a_rewrite_that_needs_no_declaration_states_none():
    model = parse("g (float[N] a, float[N] b) => (float[N] y) { s = Add(a, b) y = Elu(s) }")
    assert not rewrite(model).findings


def test_a_declared_rank_is_relied_on_only_with_a_warning():
    model = parse(RESHAPED)
    assert dims(from_proto(model).graph[0].outputs[0]) is None
    result = rewrite(model)
    assert "lower-nonzero" in fired(result) and "'r' always have the rank" in assumed(result)[0]


def test_the_declared_rank_of_a_carried_value_is_no_fact():
    model = parse("""
        g (float[1,1,3] x) => (float[] y) <int64 two = {2}, bool go = {1}, int64[1] first = {0}> {
            y = Loop(two, go, x)
            <body = b (int64 i, bool c, float[1,1,3] p) => (bool d, float[] q) {
                d = Identity(c) q = Squeeze(p, first) }> }""")
    loop = from_proto(model).graph[0]
    assert dims(loop.attributes["body"].value.inputs[2]) is None and dims(loop.outputs[0]) is None


@pytest.mark.parametrize(("after", "count"), [("Elu", 1), ("Relu", 0)])
def test_a_rewrite_after_a_plugin_states_that_it_trusts_the_declared_shape(after, count):
    model = parse(f"""
        <ir_version: 8, opset_import: ["" : 17, "acme" : 1]>
        g (float[N,4] x) => (float[N,4] y) <float[N,4] h> {{
            e = Elu(x) [warp] h = acme.Warp(e) y = {after}(h) }}""")
    assert sum("'warp'" in fact for fact in assumed(rewrite(model, plugin=["Warp"]))) == count


def test_an_overridable_shape_is_neither_a_constant_nor_a_size():
    text = """g (float[6] x, int64[2] s) => (float[] y) <int64[2] s = {2, 3}> {
        r = Reshape(x, s) y = Hardmax<axis=0>(r) }"""
    graph = from_proto(parse(text)).graph
    assert constant(graph.inputs[1]) is None and dims(graph[0].outputs[0]) == (None, None)

    feeds = {"x": np.arange(6, dtype=np.float32), "s": np.array([3, 2])}
    result = rewrite(parse(text), "8.5", ignore=["initializer-inputs"])
    assert_same(run(parse(text), feeds), run(result.proto, feeds))


def test_before_ir_4_a_listed_weight_cannot_be_overridden():
    model = parse("""
        <ir_version: 3, opset_import: ["" : 8]>
        g (float[2] x, float[2] w) => (float[2] y) <float[2] w = {1, 2}> { y = Mul(x, w) }""")
    assert constant(from_proto(model).graph.inputs[1]).tolist() == [1, 2]
