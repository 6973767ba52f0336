"""Simulated TF32 excuses an engine only as far as TF32 can be the cause."""

import numpy as np
import pytest

import onnxfix
from tests.support import parse
from tests.verification.detectors import changed
from tests.verification.simulated_engine import run_step

WAVES = """g (float[50,TERMS] x, float[TERMS,40] w) => (float[50,40] y) <float gain = {1.0}> {
    angles = MatMul(x, w) waves = Sin(angles) y = Mul(waves, gain) }"""


def waves(write, terms, gain):
    """The original, the candidate, and what its engine computes."""
    text = WAVES.replace("TERMS", str(terms))
    original = write(text, "a.onnx")
    return original, original, write(changed(text, "{1.0}", f"{{{gain}}}"), "b.onnx")


def sample(terms, scale):
    rng = np.random.default_rng(0)
    x, w = (rng.normal(size=shape).astype("f") for shape in ((50, terms), (terms, 40)))
    return {"x": x * scale, "w": w}


@pytest.mark.parametrize(("gain", "status"), [(1.0, "passed"), (1.05, "failed")])
def test_an_input_that_magnifies_rounding_excuses_no_other(write, gain, status):
    inputs = [sample(8, 1), sample(8, 100)]
    assert run_step(*waves(write, 8, gain), inputs=inputs)[0].status == status


@pytest.mark.parametrize(("terms", "status"), [(4, "failed"), (5, "passed")])
def test_a_thin_product_gets_no_allowance(write, terms, status):
    step, _ = run_step(*waves(write, terms, 1.0), inputs=[sample(terms, 100)])
    assert step.status == status


def test_unless_a_relu_keeps_it_a_matrix_kernel(write):
    path = write(changed(WAVES.replace("TERMS", "4"), "Sin", "Relu"))
    step, _ = run_step(path, path, inputs=[sample(4, 1)])
    assert step.status == "passed" and step.error > 1e-4


WOKEN = """g (float[8,8] x, float[8,8] w) => (float[8,8] y, float[8,8] z) <float far = {20.0}> {
    y = PRODUCT(x, w) beyond = Sub(x, far) z = Relu(beyond) }"""


@pytest.mark.parametrize(("product", "is_left_out"), [("MatMul", True), ("Mul", False)])
def test_a_loud_input_is_kept_from_an_engine_that_may_use_tf32(product, is_left_out):
    model = parse(WOKEN.replace("PRODUCT", product))
    notes = onnxfix.verify(model, model, verify="reference").verification.notes
    assert any("times 32 was compared only in FP32" in note for note in notes) == is_left_out
