"""A right rewrite is not blamed for the original's own noise, and a wrong one still is."""

import numpy as np
import onnx
import pytest

import onnxfix
from tests.support import at_opset, fired, parse

SMALL_ELU = """g (float[64,64] x) => (float[64,64] y)
    <float small = {{1e-4}}, float gain = {{{}}}> {{
    h = Mul(x, small) e = Elu(h) y = Mul(e, gain) }}"""


def reference(result):
    return result.verification.steps[0]


def test_safe_elu_stays_where_onnxruntimes_elu_is_the_one_that_is_off():
    result = onnxfix.apply(parse(SMALL_ELU.format(1e4)), verify="reference")
    assert result.ok and "safe-elu" in fired(result)
    assert reference(result).error > 1e-4 and "within onnxruntime's own" in reference(result).detail


def test_that_noise_does_not_cover_a_real_fault():
    right, wrong = (parse(SMALL_ELU.format(gain)) for gain in (10000, 10050))
    assert reference(onnxfix.verify(right, wrong, verify="reference")).status == "failed"


def test_a_noisy_output_does_not_cover_a_fault_in_another():
    text = """g (float[64,64] x) => (float[64,64] y, float[64,64] z)
        <float small = {{1e-5}}, float gain = {{{}}}> {{
        h = Mul(x, small) y = Elu(h) z = Mul(x, gain) }}"""
    result = onnxfix.verify(*(parse(text.format(gain)) for gain in (1, 1.0005)), verify="reference")
    assert "output 'z'" in result.verification.failure.detail


def test_a_model_that_magnifies_its_last_bits_may_be_reordered():
    text = """g (float[4096] x) => (float[4096] y) <float a = {{70.1}}, float b = {{130.7}}> {{
        p = Mul(x, {}) q = Mul(p, {}) y = Sin(q) }}"""
    result = onnxfix.verify(
        parse(text.format(*"ab")), parse(text.format(*"ba")), verify="reference"
    )
    assert result.ok and "last bit" in reference(result).detail


@pytest.mark.parametrize("target", ["8.5", "rtx"])
def test_a_scatter_stays_although_onnxruntime_races_on_repeated_indices(target):
    model = at_opset(
        18,
        """g (float[8,64] x, int64[20000,1] i, float[20000,64] u) => (float[8,64] y) {
            y = ScatterND<reduction="add">(x, i, u) }""",
    )
    result = onnxfix.apply(model, target=target, verify="reference")
    assert result.ok and "lower-scatter-reduction" in fired(result)


def test_matmul_nbits_is_compared_without_onnxruntimes_rounding():
    model = at_opset(
        17,
        """g (float[4,64] x) => (float[4,16] y) { y = com.microsoft.MatMulNBits<
            K=64, N=16, bits=4, block_size=32, accuracy_level=4>(x, w, s) }""",
        microsoft=True,
    )
    rng = np.random.default_rng(0)
    weights = {"w": rng.integers(0, 256, (16, 2, 16), np.uint8), "s": rng.random(32, np.float32)}
    model.graph.initializer.extend(onnx.numpy_helper.from_array(a, n) for n, a in weights.items())
    result = onnxfix.apply(model, target="rtx", verify="reference")
    assert result.ok and "lower-ms-matmul-nbits" in fired(result)
    assert result.verification.steps[0].error < 1e-5
