"""Padded positions and discarded queries."""

import numpy as np
import onnx
import pytest

import onnxfix
from tests.support import ENGINE, parse, rewrite

WEIGHTS = {"table": (20, 8), "wq": (8, 8), "wc": (8, 3), "wb": (8, 4)}
# `stray` goes to the positions that the mask leaves out. HALF makes a candidate reduced.
ENCODER = """g (int64[B,S] ids, int64[B,S] attention_mask) => (float[] y)
    <int64[1] one = {1}, int64[1] two = {2}, float low = {-1e4}, float nought = {0},
    float stray = {0.0}, float gain = {1.0}> {
    x = Gather(table, ids) q = MatMul(x, wq) k = Transpose<perm=[0,2,1]>(x) scores = MatMul(q, k)
    real = Cast<to=9>(attention_mask) keys = Unsqueeze(real, one) rows = Unsqueeze(real, two)
    masked = Where(keys, scores, low) weights = Softmax(masked) mixed = MatMul(weights, x)
    h = Add(x, mixed) extra = Where(rows, nought, stray) sum = Add(h, extra)
    out = Mul(sum, gain) y = Identity(out) }"""
DETECTOR = """g (float[1,10,8] x, float[1,10,3] prior) => (float[] logits, float[] y)
    <float[10,1] stray = {0,0,0,0,0,0,0,0,0,0}, float[10,1] lift = {0,0,0,0,0,0,0,0,0,0}> {
    k = Transpose<perm=[0,2,1]>(x) scores = MatMul(x, k) weights = Softmax(scores)
    h = MatMul(weights, x) c = MatMul(h, wc) t = Tanh(c) classes = Add(t, prior)
    last = Constant<value_floats=[0.0, 0.0, 1.0]>() shift = Mul(lift, last)
    logits = Sub(classes, shift)
    b = MatMul(h, wb) moved = Add(b, stray) half = Identity(moved) y = Sigmoid(half) }"""


def built(text, *changes, half=False):
    for old, new in zip(changes[::2], changes[1::2], strict=True):
        assert old in text
        text = text.replace(old, new)
    if half:
        text = text.replace("y = Identity(out)", "n = Cast<to=10>(out) y = Cast<to=1>(n)")
        text = text.replace("half = Identity(moved)", "n = Cast<to=10>(moved) half = Cast<to=1>(n)")
    model, rng = parse(text), np.random.default_rng(0)
    for name in (name for name in WEIGHTS if name in text):
        weight = rng.normal(0, 0.5, WEIGHTS[name]).astype(np.float32)
        model.graph.initializer.append(onnx.numpy_helper.from_array(weight, name))
    return model


def reference(original, candidate, **options):
    return onnxfix.verify(original, candidate, verify="reference", **options).verification


STRAY = ("stray = {0.0}", "stray = {3.0}")
INVERTED = ("real = Cast<to=9>(attention_mask)", "pad = Cast<to=9>(attention_mask) real = Not(pad)")
SEQUENCE_FIRST = ("out = Mul(sum, gain)", "g = Mul(sum, gain) out = Transpose<perm=[1,0,2]>(g)")
PADDED = {
    "ids": np.arange(16).reshape(2, 8),
    "attention_mask": (np.arange(8) < [[8], [5]]).astype(np.int64),
}


@pytest.mark.parametrize("form", [(), INVERTED, SEQUENCE_FIRST])
def test_padded_positions_are_reported_apart(form):
    original = built(ENCODER, *form)
    step = reference(original, built(ENCODER, *form, *STRAY, half=True), inputs=PADDED).steps[0]
    assert step.status == "passed" and step.error < 1e-3
    assert "padded positions were set apart, where output 'y' has error" in step.detail
    wrong = built(ENCODER, *form, "gain = {1.0}", "gain = {1.02}", half=True)
    assert reference(original, wrong, inputs=PADDED).failure


def test_an_overflow_at_padded_positions_gets_a_note():
    found = reference(built(ENCODER), built(ENCODER, STRAY[0], "stray = {1e6}", half=True))
    assert found.level == "reference"
    assert any(n.startswith("At padded positions, output 'y' has NaN or inf") for n in found.notes)


def test_the_proof_in_fp32_counts_padded_positions():
    assert reference(built(ENCODER), built(ENCODER, *STRAY)).failure


@pytest.mark.parametrize(
    "form",
    [
        ("Softmax(masked)", "Softmax(scores)"),  # the mask hides nothing
        ("h = Add(x, mixed)", "h = Identity(q)"),  # nor is there anything to hide
        ("h = Add(x, mixed)", "h = Where(rows, mixed, nought)"),  # padding is promised to be zero
        ("h = Add(x, mixed)", "h = MatMul(k, mixed)"),  # the axis only has the mask's length
    ],
)
def test_what_only_looks_like_padding_counts(form):
    assert reference(
        built(ENCODER, *form), built(ENCODER, *form, *STRAY, half=True), inputs=PADDED
    ).failure


def detections(prior=((5, 0, 0),) * 2 + ((0, 0, 5),) * 8):
    x = np.random.default_rng(1).normal(size=(1, 10, 8)).astype(np.float32)
    return {"x": x, "prior": np.array([prior], np.float32)}


def disturbed(name, query, amount, *form):
    items = ["0"] * 10
    before, items[query] = f"{name} = {{{','.join(items)}}}", str(amount)
    return built(DETECTOR, *form, before, f"{name} = {{{','.join(items)}}}", half=True)


def test_discarded_queries_are_reported_apart_and_must_stay_discarded():
    original, inputs = built(DETECTOR), detections()
    step = reference(original, disturbed("stray", 7, 2), inputs=inputs).steps[0]
    assert step.status == "passed" and "discarded queries were set apart" in step.detail
    assert reference(original, disturbed("stray", 1, 0.2), inputs=inputs).failure
    failure = reference(original, disturbed("lift", 7, 6), inputs=inputs).failure
    assert "keeps 1 of the queries that the original discards" in failure.detail


@pytest.mark.parametrize(
    ("form", "prior"),
    [
        ((), [(0, 0, 5)] * 10),  # nothing would be left
        ((), [(5, 0, 0)] * 7 + [(0, 0, 5)] * 3),  # the last class is one like the others
        ((), [(-9, -9, -3)] * 10),  # each class has its own sigmoid
        (("Sigmoid", "Tanh"), [(5, 0, 0)] * 2 + [(0, 0, 5)] * 8),  # there are no boxes
    ],
)
def test_other_models_lose_no_rows(form, prior):
    candidate = disturbed("stray", 7, 2, *form)
    assert reference(built(DETECTOR, *form), candidate, inputs=detections(prior)).failure


@pytest.mark.gpu
def test_an_engine_is_judged_at_real_positions():
    # Without barriers it does not reach level run on TensorRT-RTX 1.4, probably for a fusion.
    candidate = rewrite(built(ENCODER, *STRAY, half=True), barrier=["scores", "mixed"]).proto
    found = onnxfix.verify(built(ENCODER), candidate, inputs=PADDED, **ENGINE).verification
    assert found.level == "run" and "padded positions" in found.steps[2].detail, found
