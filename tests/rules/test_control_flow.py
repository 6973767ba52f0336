import numpy as np
import onnx
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.rules.tensors import advice
from tests.support import (
    assert_fixes,
    assert_same,
    at_opset,
    build_failure,
    draw,
    operators,
    rewrite,
    run,
    run_engine,
)

CONSTANTS = """int64[1] c0 = {0}, int64[1] c1 = {1}, int64[1] c2 = {2}, int64[1] flat = {-1},
    int64 zero = {0}, int64 one = {1}, int64 five = {5}, int64 endless = {9223372036854775807},
    bool go = {1}, float enough = {3}"""
opsets = st.sampled_from([13, 17, 21])


def graph(inputs, outputs, nodes, opset=17, more=""):
    return at_opset(opset, f"g ({inputs}) => ({outputs}) <{CONSTANTS} {more}> {{ {nodes} }}")


def choice(then, otherwise, kind="float[]"):
    return f"""If(flag) <then_branch = t () => ({kind} p) {{ {then} }},
        else_branch = e () => ({kind} q) {{ {otherwise} }}>"""


def squeeze_if(axis):
    return f"""shape = Shape(x) size = Gather(shape, {axis}) flag = Equal(size, c1)
        w = {choice(f"p = Squeeze(x, {axis})", "q = Identity(x)")}"""


def both_ways(model):
    return [draw(model) | {"flag": np.array(truth)} for truth in (True, False)]


@given(st.lists(st.sampled_from(["1", "3"]), min_size=2, max_size=2), st.integers(1, 2), opsets)
def test_a_known_condition_is_folded(sizes, axis, opset):
    kept = [size for at, size in enumerate(sizes, 1) if at != axis or size != "1"]
    inputs, outputs = f"float[N,{','.join(sizes)}] v", f"float[N,{','.join(kept)}] y"
    hidden = "s = Shape(v) same = Div(s, c1) x = Reshape(v, same)"
    model = graph(inputs, outputs, f"{hidden} {squeeze_if(f'c{axis}')} y = Neg(w)", opset)
    assert "If" not in operators(assert_fixes("fold-if", model, target="10.8"))


def test_an_unsupported_node_in_a_dead_branch_goes_and_weights_move_out():
    nodes = """flag = Less(zero, one) y = If(flag) <
        then_branch = t () => (float[2] p) <float[2] k = {1, 2}> { p = Mul(x, k) },
        else_branch = e () => (float[2] q) { q = Bernoulli(x) }>"""
    fixed = assert_fixes("fold-if", graph("float[2] x", "float[2] y", nodes))
    assert operators(fixed) == ["Mul", "Identity"]
    assert build_failure(fixed) is None


@pytest.mark.parametrize(
    ("rule", "after", "output", "widths"),
    [
        ("bypass-if", "y = Reshape(w, flat)", "float[M] y", [1, 3]),
        ("bypass-if", "y = Transpose<perm = [1, 0]>(w)", "float[N,4] y", [2, 3]),
        ("sink-into-if", "e = Exp(w) y = ReduceMax<keepdims = 0>(e)", "float y", [1, 3]),
    ],
)
def test_squeezing_a_dynamic_axis(rule, after, output, widths):
    model = graph("float[4,N] x", output, f"{squeeze_if('c1')} {after}")
    fixed = assert_fixes(rule, model, *(draw(model, dynamic=width) for width in widths))
    assert build_failure(fixed) is None


@given(
    st.sampled_from(["p = Reshape(x, flat)", "p = Unsqueeze(x, c0)", "p = ReduceSum(x, c0)"]),
    st.sampled_from(
        [
            "y = ReduceSum<keepdims = 0>(w)",
            "m = ReduceMax<keepdims=0>(w) n = Neg(m) d = Add(w, n) y = ReduceSum<keepdims=0>(d)",
            "s = Shape(w) n = ReduceSum<keepdims = 0>(s) y = Cast<to = 1>(n)",
            "m = ReduceMax<keepdims=0>(w) n = Neg(m) k = ReduceMin<keepdims=0>(w) y = Mul(n, k)",
        ]
    ),
    st.sampled_from(["3,4", "N,2"]),
    opsets,
)
def test_readers_sink_until_the_ranks_agree(then, after, shape, opset):
    nodes = f"w = {choice(then, 'q = ReduceSum<keepdims = 0>(x)')} {after}"
    model = graph(f"float[{shape}] x, bool flag", "float y", nodes, opset)
    assert_fixes("sink-into-if", model, *both_ways(model))


def test_a_sequence_from_an_if_is_read_inside_it():
    made = choice(
        "p = SequenceConstruct(x)", "n = Neg(x) q = SequenceConstruct(x, n)", "seq(float[])"
    )
    nodes = f"w = {made} y = ConcatFromSequence<axis = 0>(w)"
    model = graph("float[2] x, bool flag", "float[N] y", nodes)
    assert build_failure(assert_fixes("sink-into-if", model, *both_ways(model))) is None


@given(st.lists(st.integers(1, 3), min_size=3, max_size=3), st.sampled_from([11, 13, 17]))
def test_branches_of_different_sizes_are_padded(sizes, opset):
    a, b, c = sizes
    inputs = f"float[{a},N,{b}] x, float[{c},N,{b + 1}] z, bool flag"
    model = graph(inputs, "float[A,N,B] y", f"y = {choice('p = Neg(x)', 'q = Abs(z)')}", opset)
    assert_fixes("pad-if-branches", model, *both_ways(model), target="8.5")


def loop(limit, condition, step="n = Add(a, x)", start="go", opset=17, shape="2"):
    nodes = f"""y, rows = Loop({limit}, {start}, x) <body = b (int64 i, bool going, float[] a)
        => (bool again, float[] n, float row) {{
            {step} row = ReduceSum<keepdims = 0>(n) again = {condition} }}>"""
    return graph(f"float[{shape}] x, int64 k", "float[M] y, float[T] rows", nodes, opset)


def feeds(value, k=4):
    return {"x": np.full(2, value, np.float32), "k": np.array(k)}


@given(
    st.sampled_from(["five", "k", "endless", '""']),
    st.sampled_from(["Less(row, enough)", "Less(i, one)", "Less(i, k)"]),
    st.sampled_from(["go", '""']),
    st.sampled_from(["2", "N"]),
    opsets,
)
def test_loops_that_end_early(limit, condition, start, shape, opset):
    model = loop(limit, condition, start=start, opset=opset, shape=shape)
    assert_fixes("lower-loop-trips", model, feeds(0.2), feeds(0.5, 1), feeds(9), feeds(0.5, 7))


EARLY_EXITS = [loop(limit, "Less(row, enough)") for limit in ("five", "k", "endless")]


def limited_by_a_size():
    model = loop("size", "Less(row, enough)", shape="N")
    model.graph.node.insert(0, onnx.helper.make_node("Size", ["x"], ["size"]))
    return model


@pytest.mark.parametrize("model", [EARLY_EXITS[0], limited_by_a_size()])
def test_tensorrt_8_takes_no_size_from_the_count(model):
    fixed = assert_fixes("lower-loop-trips", model, feeds(0.2), feeds(0.5), feeds(9), target="8.5")
    assert not rewrite(fixed, "8.5").changes


@pytest.mark.parametrize("model", EARLY_EXITS[1:])
def test_tensorrt_8_needs_a_known_limit(model):
    assert "trip limit must be" in advice(model, "lower-loop-trips", "8.5")


@pytest.mark.parametrize("model", [*EARLY_EXITS, loop("five", "Identity(going)", start='""')])
def test_fixed_loops_build(model):
    assert build_failure(rewrite(model).proto, feeds(0.5)) is None


@pytest.mark.parametrize(
    "model",
    [
        *(pytest.param(m, marks=pytest.mark.gpu) for m in (EARLY_EXITS[0], limited_by_a_size())),
        *(pytest.param(m, marks=pytest.mark.gpu("10+, rtx")) for m in EARLY_EXITS[1:]),
    ],
)
def test_early_exits_match_on_an_engine(model):
    for sample in (feeds(0.5), feeds(9)):
        assert_same(run(model, sample), run_engine(rewrite(model).proto, sample))


@given(
    st.sampled_from(
        [
            "n = Concat<axis = 0>(a, x)",
            "u = Unsqueeze(i, c0) s = Slice(x, c0, u) t = ReduceSum(s) n = Add(a, t)",
            "r = Range(zero, i, one) f = Cast<to = 1>(r) t = ReduceSum(f) n = Add(a, t)",
        ]
    ),
    st.sampled_from([("five", "Identity(going)"), ("endless", "Less(i, one)")]),
    st.sampled_from(["2", "N"]),
    opsets,
)
def test_loops_whose_shapes_change_are_unrolled(step, ending, shape, opset):
    model = loop(*ending, step, opset=opset, shape=shape)
    assert "Loop" not in operators(assert_fixes("unroll-loop", model))


@pytest.mark.parametrize(("limit", "said"), [("k", "run time"), ("many", "4096 nodes")])
def test_a_growing_loop_that_cannot_be_unrolled_is_named(limit, said):
    nodes = f"""[grow] y = Loop({limit}, go, x) <body = b (int64 i, bool going, float[] a)
        => (bool again, float[] n) {{ n = Concat<axis = 0>(x, a) again = Identity(going) }}>"""
    model = graph("float[2] x, int64 k", "float[M] y", nodes, more=", int64 many = {5000}")
    (finding,) = rewrite(model).findings
    assert finding.node == "grow"
    assert said in finding.advice


def test_an_output_whose_rank_depends_on_a_flag_is_named():
    nodes = f"[pick] y = {choice('p = Reshape(x, flat)', 'q = Neg(x)')}"
    (finding,) = rewrite(graph("float[3,4] x, bool flag", "float[] y", nodes)).findings
    assert finding.node == "pick"
    assert "each value of the condition" in finding.advice


def windows(size, limit, stride, length):
    nodes = f"""shape = Shape(x) rows = Gather(shape, one)
        y = Loop({limit}, go) <body = b (int64 i, bool going) => (bool again, float row) {{
            u = Unsqueeze(i, c0) start = Mul(u, c{stride}) end = Add(start, c{length})
            window = Slice(x, start, end, c1) row = ReduceSum<keepdims = 0>(window)
            again = Identity(going) }}>"""
    return graph(f"float[2,{size}] x", "float[T] y", nodes)


@given(st.integers(1, 2), st.integers(1, 2), st.integers(5, 11))
def test_windows_become_gathers_only_if_they_stay_inside(stride, length, size):
    rule = "lower-loop-slice" if 4 * stride + length <= size else "unroll-loop"
    assert_fixes(rule, windows(size, "five", stride, length))


def test_a_window_over_a_dynamic_axis_stays_a_loop():
    fixed = assert_fixes("lower-loop-slice", windows("N", "rows", 1, 1))
    assert build_failure(fixed) is None


@given(st.integers(-3, -1), st.integers(-3, 2), st.integers(0, 1), opsets)
def test_negative_scan_axes(read, written, backwards, opset):
    nodes = f"""y, rows = Scan(start, x) <num_scan_inputs = 1, scan_input_axes = [{read}],
        scan_output_axes = [{written}], scan_input_directions = [{backwards}],
        body = b (float[2,2] a, float[2,2] item) => (float[2,2] n, float[2,2] row) {{
            n = Add(a, item) row = Neg(n) }}>"""
    inputs, outputs = "float[2,2] start, float[2,2,2] x", "float[2,2] y, float[2,2,2] rows"
    assert_fixes("lower-scan-axes", graph(inputs, outputs, nodes, opset))


def assumptions(model):
    return [found.message for found in rewrite(model).findings if "assume" in found.message]


@pytest.mark.parametrize(("first", "assumed"), [("rows", 1), ("c1", 0)])
def test_bypassing_assumes_that_a_dynamic_size_is_not_zero(first, assumed):
    after = f"rows = Gather(shape, c0) to = Concat<axis = 0>({first}, flat) y = Reshape(w, to)"
    model = graph("float[B,N] x", "float[A,M] y", f"{squeeze_if('c1')} {after}")
    assert_fixes("bypass-if", model, *(draw(model, dynamic=size) for size in (1, 3)))
    assert len(assumptions(model)) == assumed


SIZES = "s = Shape(x) t = Shape(z) mine = Gather(s, zero) theirs = Gather(t, zero)"
UNEQUAL = {"x": np.ones(2, np.float32), "z": np.ones(4, np.float32)}


def test_a_shared_name_does_not_decide_a_condition():
    nodes = f"""{SIZES} flag = Equal(mine, theirs)
        w = {choice("p = Neg(x)", "q = Unsqueeze(z, c0)")}
        y = ReduceSum<keepdims = 0>(w)"""
    model = graph("float[N] x, float[N] z", "float y", nodes)
    assert_fixes("sink-into-if", model, draw(model), UNEQUAL, target="10.8")


def test_a_window_that_rests_on_a_shared_name_is_an_assumption():
    nodes = f"""{SIZES} y = Loop(theirs, go) <body = b (int64 i, bool going)
        => (bool again, float row) {{ start = Unsqueeze(i, c0) end = Add(start, c1)
            window = Slice(x, start, end) row = ReduceSum<keepdims = 0>(window)
            again = Identity(going) }}>"""
    model = graph("float[N] x, float[N] z", "float[T] y", nodes)
    assert_fixes("lower-loop-slice", model)
    (assumed,) = assumptions(model)
    assert "share a name" in assumed
    assert not assumptions(windows("N", "rows", 1, 1))


def test_a_counted_iteration_number_keeps_its_declared_shape():
    nodes = """y = Loop("", go) <body = b (int64[1] i, bool going) => (bool again, int64[1] row) {
        row = Identity(i) last = ReduceMax<keepdims = 0>(i) again = Less(last, k) }>"""
    model = graph("int64 k", "int64[T,1] y", nodes)
    assert_fixes("lower-loop-trips", model, {"k": np.array(0)}, {"k": np.array(3)})


@pytest.mark.parametrize("limit", ["k", "endless"])
@pytest.mark.parametrize("size", [0, 1])
def test_loops_over_nothing_and_over_one_element(limit, size):
    model = loop(limit, "Less(i, k)", shape="N")
    samples = ({"x": np.ones(size, np.float32), "k": np.array(k)} for k in (0, 1, 2))
    assert_fixes("lower-loop-trips", model, *samples)


def test_seeded_random_numbers_are_not_unrolled():
    step = "r = RandomNormalLike<seed = 1.0>(x) n = Concat<axis = 0>(a, r)"
    assert "seeded" in advice(loop("five", "Identity(going)", step), "unroll-loop")


def test_the_limit_on_unrolling_counts_inner_loops():
    nodes = """y = Loop(many, go, x) <body = outer (int64 i, bool going, float[] a)
        => (bool again, float[] n) { again = Identity(going)
            counted = Range(zero, i, one) start = Cast<to = 1>(counted)
            n = Loop(many, go, start) <body = inner (int64 j, bool on, float[] b)
                => (bool more, float[] m) { more = Identity(on)
                    r = Range(zero, j, one) f = Cast<to = 1>(r) m = Concat<axis = 0>(b, f) }> }>"""
    model = graph("float[2] x", "float[M] y", nodes, more=", int64 many = {300}")
    (finding,) = rewrite(model).findings  # the inner loop is small enough
    assert "4096 nodes" in finding.advice
