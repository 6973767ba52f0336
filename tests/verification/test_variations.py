"""Generated inputs must reach the faults that ordinary ones pass by."""

import numpy as np
import pytest

import onnxfix
from tests.support import parse

NUMBERS = """<float zero = {0}, float big = {1000}, float huge = {1e9}, int64 one = {1},
    int64 nought = {0}, int64 token = {4321}, int64[1] first = {0}, int64[1] second = {1}>"""
IF = """y = If(c) <then_branch = a () => (float[] p) {{ p = {}(x) }},
                   else_branch = b () => (float[] q) {{ q = Abs(x) }}>"""


def model(inputs, body):
    return parse(f"g ({inputs}) => (float[] y) {NUMBERS} {{ {body} }}")


def verify(original, candidate, **options):
    return onnxfix.verify(original, candidate, verify="reference", **options).verification


@pytest.mark.parametrize(
    ("others", "condition"),
    [
        (", bool f, bool h", "n = Not(h) c = And(f, n)"),
        (", int64 k", "c = Equal(k, token)"),
        ("", "m = ReduceMin<keepdims=0>(x) c = Greater(m, big)"),
        ("", "m = ReduceMax<keepdims=0>(x) c = Less(m, zero)"),
        ("", "s = Shape(x) t = Gather(s, one) c = Equal(t, one)"),
        ("", "s = Size(x) t = Shape(x) n = Gather(t, one) c = Equal(s, nought)"),
    ],
    ids=["two flags", "an integer", "large values", "negative values", "size 1", "size 0"],
)
def test_a_rare_branch_is_taken(others, condition):
    inputs = f"float[N,T] x{others}"
    right, wrong = (model(inputs, f"{condition} {IF.format(op)}") for op in ("Neg", "Transpose"))
    assert verify(right, wrong).failure
    same = verify(right, right)
    assert same.level == "reference" and not any("never ran" in note for note in same.notes)


def test_a_branch_that_no_input_takes_is_named():
    hopeless = model(
        "float[N] x", "m = ReduceL2<keepdims=0>(x) c = Less(m, zero) [gate] " + IF.format("Neg")
    )
    assert verify(hopeless, hopeless).notes == (
        "These never ran, so they were not compared: the then branch of 'gate'.",
    )


def test_a_branch_that_the_real_samples_miss_is_named():
    gated = model("float[N] x, bool c", "[gate] " + IF.format("Neg"))
    found = verify(gated, gated, inputs={"x": np.ones(3), "c": np.array(True)})
    assert found.samples == 1 and "the else branch of 'gate'" in found.notes[0]


def test_a_branch_within_the_profile_reaches_every_level(tmp_path):
    gated = model("float[N] x, int64 k", "c = Equal(k, token) " + IF.format("Neg"))
    result = onnxfix.apply(gated, precision="fp16", verify="reference")
    assert result.ok and result.verification.samples == 3


@pytest.mark.parametrize(
    ("inputs", "right", "wrong", "change"),
    [
        (
            "float[N,T] x, int64[N,T] mask",
            "m = Cast<to=1>(mask) y = Mul(x, m)",
            "r = CumSum<reverse=1>(mask, one) b = Cast<to=9>(r) y = Where(b, x, zero)",
            "padded on the left",
        ),
        (
            "float[N,T] x",
            "y = Transpose(x)",
            "t = Transpose(x) f = Flatten<axis=0>(t) s = Shape(t) y = Reshape(f, s)",
            "of shape [2, 0]",
        ),
        (
            "float[N,T] x",
            "y = Identity(x)",
            "m = Sqrt(big) y = Min(x, m)",
            "times 32",
        ),
        (
            "float[T,4] x, int64[K] i",
            "y = Gather(x, i)",
            "j = Max(i, nought) y = Gather(x, j)",
            "from -",
        ),
    ],
    ids=["mask", "empty", "scale", "negative index"],
)
def test_a_fault_that_the_samples_miss_is_found(inputs, right, wrong, change):
    assert change in verify(model(inputs, right), model(inputs, wrong)).failure.detail


def test_sizes_outside_the_given_shapes_are_not_tried():
    condition = "s = Shape(x) t = Gather(s, one) c = Equal(t, one) "
    right, wrong = (model("float[N,T] x", condition + IF.format(op)) for op in ("Neg", "Exp"))
    assert verify(right, wrong, min_shapes="x:1x2", max_shapes="x:2x8").level == "reference"


def test_another_tools_fp16_model_is_checked_at_size_1():
    condition = "s = Shape(w) t = Gather(s, one) c = Equal(t, one) "
    narrow = "h = Cast<to=10>(w) x = Cast<to=1>(h) "
    right, wrong = (
        model("float[N,T] w", narrow + condition + IF.format(o)) for o in ("Neg", "Exp")
    )
    assert verify(right, right).level == "reference"
    assert "of shape" in verify(right, wrong).failure.detail


def test_a_saturated_softmax_is_compared_at_another_scale():
    sharp, sharper = (
        model("float[4,5] x", f"{scaling} y = Softmax(s)")
        for scaling in ("h = Mul(x, big) s = Mul(h, big)", "s = Mul(x, huge)")
    )
    assert verify(sharp, sharper).failure


def test_an_output_that_ignores_its_input_is_inconclusive():
    stuck = model("float[4] x", "z = Mul(x, zero) y = Add(z, big)")
    step = verify(stuck, stuck).steps[0]
    assert step.status == "inconclusive" and "same for every input" in step.detail


def test_an_output_that_follows_from_sizes_alone_is_conclusive():
    sizes = model("float[N,4] x", "s = Shape(x) y = Cast<to=1>(s)")
    assert verify(sizes, sizes).level == "reference"


def test_a_custom_rule_that_is_wrong_only_at_size_1_is_undone(tmp_path):
    (tmp_path / "mine.py").write_text("""
from onnxfix.rules import NodeRule

class Sloppy(NodeRule):
    name = "sloppy"
    operators = ("Abs",)

    def detect(self, node, context):
        return "unwanted"

    def fix(self, node, op, context):
        x = op.input(0)
        return op.Where(op.Equal(x.dim(1), 1), x, op.Max(x, -x))
""")
    result = onnxfix.apply(model("float[N,T] x", "y = Abs(x)"), rule=tmp_path / "mine.py")
    assert [undone.rule for undone in result.undone] == ["sloppy"]


def test_an_output_that_is_nan_on_the_samples_is_compared_where_it_is_not():
    partial = model("float[3] x", "y = Acosh(x)")
    assert verify(partial, partial).level == "reference"


def test_a_branch_that_only_the_candidate_has_is_taken():
    gated = "m = ReduceMin<keepdims=0>(x) c = Greater(m, big) " + IF.format("Neg")
    assert verify(model("float[N] x", "y = Abs(x)"), model("float[N] x", gated)).failure
