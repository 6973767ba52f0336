"""TensorRT-RTX in the place of a release that has operators which it lacks."""

import onnx
import pytest

import onnxfix
from onnxfix.graph.io.load import load
from onnxfix.runtime.model_file import ModelFile
from onnxfix.targets import parse_target
from onnxfix.verification.stand_in import find_gap
from tests.support import installation, operators, parse

NMS = """g (float[1,6,4] boxes, float[1,1,6] scores) => (int64[K,3] y)
    <int64[1] most = {3}, float[1] overlap = {0.5}, float[1] least = {0.1}> {
    s = Sigmoid(scores) y = NonMaxSuppression(boxes, s, most, overlap, least) }"""
NONZERO = "g (float[6] x) => (int64[1,K] y) { r = Relu(x) y = NonZero(r) }"


@pytest.fixture(autouse=True)
def needs_rtx():
    if not installation().rtx:
        pytest.skip("TensorRT-RTX is not the builder")


@pytest.mark.parametrize(
    ("text", "operator", "rule"),
    [(NONZERO, "NonZero", "lower-nonzero"), (NMS, "NonMaxSuppression", "lower-nms")],
)
def test_a_lowered_copy_is_built_and_the_model_is_kept(text, operator, rule):
    result = onnxfix.apply(parse(text), target="10")
    step = result.verification.steps[1]
    assert (result.exit_code, step.status) == (0, "inconclusive")
    assert "builds an engine from a copy" in step.detail and rule in step.detail
    assert f"1 {operator} node(s), which TensorRT 10 is documented to accept" in step.detail
    assert operator in operators(result.proto)


def test_a_fault_behind_the_gap_is_not_lowered_away():
    model = parse("""g (float[6] x, float[2,2] m) => (int64[1,K] y, float d) {
        y = NonZero(x) [determinant] d = Det(m) }""")
    assert onnxfix.apply(model, target="10").ok
    failure = onnxfix.verify(model, model, target="10").verification.failure
    assert (failure.level, failure.node) == ("build", "determinant")


def test_an_input_type_that_only_the_target_binds_is_part_of_the_gap(tmp_path):
    path = tmp_path / "model.onnx"
    model = parse("""g (int8[4] x, float[4] v) => (float[4] y, float[4] r) <float s = {0.5}> {
        y = DequantizeLinear(x, s) r = Relu(v) }""")
    onnx.save(model, path)
    subject, target = ModelFile(path, load(path)), parse_target("10")
    assert find_gap(subject, parse_target("rtx-1.4"), target).outputs == ["y"]
    assert find_gap(subject, parse_target("rtx-1.7"), target) is None


@pytest.mark.gpu("rtx")
def test_the_copy_is_run_and_proves_no_more_than_it_can():
    verification = onnxfix.apply(parse(NONZERO), target="10").verification
    assert (verification.level, verification.status("run")) == ("reference", "inconclusive")
    assert "the engine matches" in verification.steps[2].detail


@pytest.mark.gpu("rtx")
def test_a_wrong_output_beside_the_gap_fails():
    model = parse("""g (float[1,2,5,5] x, float[6] v) => (float[1,2,3,3] y, int64[1,K] i) {
        i = NonZero(v)
        y = MaxPool<kernel_shape=[2,2], strides=[2,2], pads=[1,1,1,1], ceil_mode=1>(x) }""")
    assert onnxfix.verify(model, model, target="10").verification.status("run") == "failed"
