"""Every rule, on dynamic variants of its example, at sizes that include 0 and 1."""

import secrets
import zlib

import numpy as np
import pytest
from hypothesis import settings

from onnxfix.rewrite.discovery import builtin_rules
from onnxfix.rewrite.examples import example_target
from tests.rules.differential import Differential
from tests.rules.runtimes import Runtimes
from tests.support import at_opset, parse

# These change which inputs a model takes. tests/shapes compares them with the original.
RESHAPING = (
    "bind-inputs",
    "distinct-dimensions",
    "dynamic-batch",
    "freeze-shapes",
    "rename-inputs",
)
RULES = [rule for rule in builtin_rules() if rule.example and rule.name not in RESHAPING]

# Why a rule's example cannot be compared at another size.
NOT_RESIZABLE = {
    "channel-slopes": "onnxruntime cannot run the original",
    "input-rank": "its input has no axes, and takes the one shape that is given",
    "lower-affine-grid": "the size is stored; see OTHER_FORMS",
    "lower-erfc": "no runtime has Erfc",
    "lower-loop-slice": "it needs the length to be static",
    "lower-ms-inverse": "it needs the matrix's size to be static; see OTHER_FORMS",
    "lower-range": "its input is a scalar",
    "lower-rank": "the sizes are stored; see OTHER_FORMS",
    "mistyped-casts": "the fault is in a declared type, and variants declare none",
    "name-nodes": "it changes nothing that is computed",
    "pad-if-branches": "it needs the lengths to be static",
    "raise-opset": "no runtime has its Erfc; see OTHER_FORMS",
    "squeeze-axes": "it needs a declared rank, and variants declare none",
    "stale-value-info": "the fault is in a declared shape, and variants declare none",
}

RANK_NINE = """
    g (float[2,3,2] x) => (float[] y) <int64[6] ones = {0, 2, 3, 5, 6, 8}> {
        high = Unsqueeze(x, ones)
        turned = Transpose<perm=[0,7,2,3,1,5,6,4,8]>(high)
        moved = Exp(turned)
        y = Squeeze(moved, ones)
    }"""

# Paths that the examples do not take: a rule, a target, an opset and a graph.
OTHER_FORMS = {
    "affine grid": ("lower-affine-grid", "rtx", 20, """
        g (float[2,2,3] theta, float[2,1,3,4] x) => (float[] y) {
            size = Shape(x)
            y = AffineGrid(theta, size)
        }"""),
    "rank nine": ("lower-rank", "rtx", 17, RANK_NINE),
    "rank nine without allowzero": ("lower-rank", "rtx", 13, RANK_NINE),
    "indices without allowzero": ("lower-pool", "8.5", 12, """
        g (float[2,3,4] x) => (float[] y, int64[] at) { y, at = MaxPool<kernel_shape=[2]>(x) }"""),
    "flattened hardmax": ("lower-hardmax", "8.5", 11, """
        g (float[2,3,4] x) => (float[] y) { y = Hardmax<axis=1>(x) }"""),
    "flattened softmax": ("raise-opset", "10", 11, """
        g (float[2,3,4] x) => (float[] y) {
            s = Softmax<axis=1>(x)
            mean = ReduceMean<axes=[0]>(s)
            centred = Sub(s, mean)
            squares = Mul(centred, centred)
            variance = ReduceMean<axes=[0]>(squares)
            one = Constant<value = float {1}>()
            padded = Add(variance, one)
            deviation = Sqrt(padded)
            y = Div(centred, deviation)
        }"""),
    "grouped norm": ("lower-opset", "8.6", 21, """
        g (float[2,4,3] x) => (float[] y) <float[4] w = {1, 2, 0.5, -1}> {
            y = GroupNormalization<num_groups=2>(x, w, w)
        }"""),
    "scattered elements": ("lower-scatter-reduction", "8.5", 16, """
        g (float[3,4,2] x, int64[5,4,2] at, float[5,4,2] new) => (float[] y) {
            y = ScatterElements<reduction="add">(x, at, new)
        }"""),
    "diagonal": ("lower-einsum", "8.5", 12, """
        g (float[2,3,3] a, float[2,3] b) => (float[] y) {
            y = Einsum<equation="bii,bi->bi">(a, b)
        }"""),
    "masked deformation": ("lower-deform-conv", "rtx", 19, """
        g (float[3,1,2,4] x, float[3,2,2,4] offsets, float[3,1,2,4] mask) => (float[] y)
        <float[1,1,1,1] w = {2}> { y = DeformConv(x, w, offsets, , mask) }"""),
    "adaptive regions": ("lower-roi-align", "rtx", 16, """
        g (float[1,2,5,5] x, float[3,4] corners, int64[3] images) => (float[] y)
        <float[4] spread = {1, 1, 4, 4}> {
            near = Tanh(corners)
            boxes = Add(near, spread)
            y = RoiAlign<output_height=2, output_width=2>(x, boxes, images)
        }"""),
    "ragged steps": ("lower-lstm-clip", "rtx", 17, """
        g (float[4,3,1] x, int32[3] lengths, float[1,3,1] h) => (float[] y, float[] last)
        <float[1,4,1] w = {0.5, -1, 1, 0.3}> {
            y, last = LSTM<hidden_size=1, clip=0.5, direction="reverse">(x, w, w, , lengths, h)
        }"""),
    "no trips": ("lower-appended-sequence", "rtx", 13, """
        g (float[3,4,2] x) => (float[] y) <int64 zero = {0}, bool go = {1}> {
            sizes = Shape(x)
            trips = Gather(sizes, zero)
            first = ReduceL1<axes=[0], keepdims=0>(x)
            start = SequenceConstruct(first)
            rows = Loop(trips, go, start) <body = b (int64 i, bool going, seq(float[]) so_far)
                => (bool again, seq(float[]) longer) {
                    again = Identity(going)
                    row = Gather(x, i)
                    longer = SequenceInsert(so_far, row)
                }>
            y = ConcatFromSequence<axis = 1>(rows)
        }"""),
    "many inverses": ("lower-ms-inverse", "rtx", 17, """
        g (float[3,2,2] x) => (float[] y) <float[2,2] strong = {9, 0, 0, 9}> {
            matrices = Add(x, strong)
            y = com.microsoft.Inverse(matrices)
        }"""),
    "masked attention": ("lower-ms-attention", "8.5", 17, """
        g (float[2,3,4] x, int32[2,3] mask, float[4,12] w, float[12] b) => (float[] y) {
            y = com.microsoft.Attention<num_heads=2>(x, w, b, mask)
        }"""),
}  # fmt: skip


@pytest.fixture(scope="module")
def runtimes():
    shared = Runtimes()
    yield shared
    shared.close()


@pytest.fixture
def explore(runtimes, request, record_property):
    """Asserts that there is no difference, and returns the rule's comparisons at new sizes."""
    is_long = not settings.default.derandomize
    seed = secrets.randbits(32) if is_long else zlib.crc32(request.node.name.encode())

    def run(model, rule, target, **options):
        differential = Differential(runtimes, np.random.default_rng(seed), thorough=is_long)
        differential.explore(model, rule, target, **options)
        differential.replace_weights(model, target, **options)
        record_property("differential", dict(differential.counts))
        assert not differential.faults, "\n".join([f"seed {seed}", *differential.faults[:5]])
        return differential.resized[rule]

    return run


@pytest.mark.parametrize("rule", RULES, ids=lambda rule: rule.name)
def test_an_example_keeps_its_results_at_every_size(rule, explore):
    options = {"unsafe": rule.unsafe, **rule.example_options}
    resized = explore(parse(rule.example), rule.name, example_target(rule), **options)
    assert resized or rule.name in NOT_RESIZABLE


@pytest.mark.parametrize("name", OTHER_FORMS)
def test_another_form_keeps_its_results_at_every_size(name, explore):
    rule, target, opset, graph = OTHER_FORMS[name]
    assert explore(at_opset(opset, graph, "com.microsoft" in graph), rule, target)


def test_a_rule_that_is_wrong_only_at_one_size_is_caught(runtimes, tmp_path):
    path = tmp_path / "careless.py"
    path.write_text(
        "from onnxfix.rules import NodeRule\n"
        "class Careless(NodeRule):\n"
        "    name, operators = 'careless', ('Flatten',)\n"
        "    def detect(self, node, context):\n"
        "        return 'it is a Flatten'\n"
        "    def fix(self, node, op, context):\n"
        "        return op.Squeeze(op.input(0))\n"
    )
    model = parse("g (float[2,3] x) => (float[2,3] y) { y = Flatten(x) }")
    differential = Differential(runtimes, np.random.default_rng(0), thorough=True)

    differential.explore(model, "careless", "rtx", rule=[path])

    assert differential.faults
    assert all("(1, " in fault or ", 1)}" in fault for fault in differential.faults)
