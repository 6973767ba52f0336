"""flatten-if, and the proof that a branch may run when it is not taken."""

import numpy as np
import pytest

from onnxfix.graph.analysis.failures import may_fail
from onnxfix.graph.io.load import from_proto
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
    int64[2] front = {0, 1}, int64[2] pairs = {-1, 2}, int64 zero = {0}, int64 two = {2},
    int64[1] most = {99}, float[1] overlap = {0.3}, float low = {0}"""
FOUND = "good = Greater(v, low) rows = NonZero(good) at = Squeeze(rows, c0)"
SUPPRESSED = """b = Unsqueeze(boxes, c0) s = Unsqueeze(scores, front)
    triples = NonMaxSuppression(b, s, most, overlap) keep = Gather<axis = 1>(triples, two)"""


def choice(then, otherwise, kind, inputs="float[6] v, float[6,4] x, bool flag", before=""):
    return at_opset(
        17,
        f"""g ({inputs}) => ({kind} y) <{CONSTANTS}> {{ {before}
            y = If(flag) <then_branch = t () => ({kind} p) {{ {then} }},
                else_branch = e () => ({kind} q) {{ {otherwise} }}> }}""",
    )


def guarded(otherwise, kind, empty):
    """torchvision's guard: the condition is that no box is left."""
    before = f"""{FOUND} boxes = Gather(x, at) scores = Gather(v, at)
        count = Size(boxes) flag = Equal(count, zero)"""
    then = f"p = Constant<value = {empty} {{}}>()"
    return choice(then, f"{SUPPRESSED} {otherwise}", kind, "float[6] v, float[6,4] x", before)


MODELS = {
    "one shape": choice(
        "p = ReduceSum<keepdims = 0>(v)",
        f"{FOUND} picked = Gather(v, at) q = ReduceSum<keepdims = 0>(picked)",
        "float",
    ),
    "bool": choice(
        "p = Not(flag)", f"{FOUND} n = Size(at) q = Greater(n, two)", "bool"
    ),
    "one uneven axis": choice("p = Neg(x)", f"{FOUND} q = Gather(x, at)", "float[K,4]"),
    "two uneven axes": choice("p = Transpose(x)", f"{FOUND} q = Gather(x, at)", "float[K,L]"),
    "indices of boxes": guarded("q = Identity(keep)", "int64[K]", "int64[0]"),
    "kept boxes": guarded("q = Gather(boxes, keep)", "float[K,4]", "float[0,4]"),
    "one mask used twice": choice(
        "p = Neg(x)",
        f"""good = Greater(v, low) r1 = NonZero(good) i1 = Transpose<perm = [1, 0]>(r1)
            r2 = NonZero(good) i2 = Transpose<perm = [1, 0]>(r2)
            boxes = GatherND(x, i1) scores = GatherND(v, i2)
            {SUPPRESSED} q = Gather(boxes, keep)""",
        "float[K,4]",
    ),
    "highest coordinate": guarded(
        "top = ReduceMax<keepdims = 0>(boxes) k = Cast<to = 1>(keep) q = Mul(k, top)",
        "float[K]",
        "float[0]",
    ),
}  # fmt: skip


def samples(model):
    """Either branch, with some scores above the threshold and with none."""
    drawn = draw(model)
    scores = [drawn | {"v": v} for v in (drawn["v"], -abs(drawn["v"]))]
    if "flag" not in drawn:
        return scores
    return [feeds | {"flag": np.array(truth)} for feeds in scores for truth in (True, False)]


@pytest.mark.parametrize("name", MODELS)
def test_either_branch_keeps_its_result(name):
    fixed = assert_fixes("flatten-if", MODELS[name], *samples(MODELS[name]))
    assert "If" not in operators(fixed)
    assert build_failure(fixed) is None


@pytest.mark.gpu
@pytest.mark.parametrize("name", MODELS)
def test_either_branch_matches_on_an_engine(name):
    fixed = rewrite(MODELS[name]).proto
    for feeds in samples(MODELS[name]):
        assert_same(run(MODELS[name], feeds), run_engine(fixed, feeds))


def test_lowering_inside_the_branch_is_not_enough():
    assert build_failure(rewrite(MODELS["indices of boxes"], ignore=["flatten-if"]).proto)


def test_a_selection_from_shapes_alone_stays_in_its_branch():
    ones = "n = Shape(v) ones = ConstantOfShape<value = int64[1] {1}>(n) rows = NonZero(ones)"
    nodes = f"{ones} at = Squeeze(rows, c0) q = Gather(v, at)"
    result = rewrite(choice("p = Neg(v)", nodes, "float[K]", "float[N] v, bool flag"))
    assert not result.findings and "If" in operators(result.proto)
    assert build_failure(result.proto) is None


def test_an_if_on_a_shape_is_flattened_if_that_is_safe_and_is_otherwise_no_finding():
    def on_shape(nodes):
        before = "n = Shape(v) flag = Equal(n, c1)"
        return choice("p = Neg(v)", f"{FOUND} {nodes}", "float[K]", "float[N] v", before)

    safe = on_shape("q = Gather(v, at)")
    sizes = [draw(safe, dynamic=size) for size in (1, 4)]
    assert build_failure(rewrite(safe, ignore=["flatten-if"]).proto, *sizes)
    assert build_failure(assert_fixes("flatten-if", safe, *sizes), *sizes) is None
    result = rewrite(on_shape("first = Gather(at, c0) q = Gather(v, first)"))
    assert not result.findings and build_failure(result.proto) is None


def test_a_branch_that_needs_its_condition_is_declined():
    model = choice("p = Neg(v)", f"{FOUND} first = Gather(at, c0) q = Gather(v, first)", "float[K]")
    assert "might fail if it ran when its branch is not taken" in advice(model, "flatten-if")


@pytest.mark.parametrize(
    ("nodes", "fails"),
    [
        ("y = Add(x, x)", False),
        ("y = Add(x, other)", True),
        ("y = Concat<axis = 0>(x, other)", False),
        ("y = Concat<axis = 1>(x, other)", True),
        ("y = Gather<axis = 1>(x, two)", False),
        ("y = Gather(x, two)", True),
        ("y = Gather<axis = 1>(x, i)", True),
        ("y = Div(i, two)", False),
        ("y = Div(two, i)", True),
        ("y = Div(i, flat)", True),
        ("y = Reshape(x, pairs)", False),
        ("y = Reshape(i, pairs)", True),
        ("y = Squeeze(x, c0)", True),
        ("t = Transpose(other) y = MatMul(x, t)", False),
        ("t = Transpose(other) y = MatMul(t, x)", True),
        ("y = ArgMax(x)", True),
        ("y, at = TopK<axis = 0>(x, c2)", True),
        ("n = Shape<end=1>(x) k = Min(n, c2) t, at = TopK<axis=0>(x, k) y = Gather(x, at)", False),
        ("t, at = TopK<axis = 1>(x, c2) y = Gather(x, at)", True),
        ("r = NonZero(x) at = Transpose<perm = [1, 0]>(r) y = GatherND(x, at)", False),
        ("r = NonZero(other) at = Transpose<perm = [1, 0]>(r) y = GatherND(x, at)", True),
        ("y = ConstantOfShape(i)", True),
        ("y = RandomNormalLike(x)", True),
    ],
)
def test_a_node_may_fail_unless_sizes_and_constants_prove_otherwise(nodes, fails):
    inputs = "float[N,4] x, float[M,4] other, int64[3] i"
    model = from_proto(at_opset(17, f"g ({inputs}) => (float[] y) <{CONSTANTS}> {{ {nodes} }}"))
    assert any(map(may_fail, model.graph)) == fails
