"""The reference is exact for UINT8 x INT8, whether or not the processor has VNNI."""

import numpy as np
import pytest

import onnxfix
from tests.rules import test_microsoft
from tests.support import parse

FULL = {"x": np.full((2, 32), 255, np.uint8), "w": np.full((32, 4), 127, np.int8)}


def test_a_product_at_the_ends_of_both_ranges():
    start = "g (uint8[2,32] x, int8[32,4] w) => (int32[2,4] y)"
    packed = parse(f"{start} {{ y = MatMulInteger(x, w) }}")
    wide = parse(f"{start} {{ a = Cast<to=6>(x) b = Cast<to=6>(w) y = MatMul(a, b) }}")
    assert onnxfix.verify(packed, wide, inputs=[FULL], verify="reference").ok


@pytest.mark.parametrize("family", ["integer_to_float", "qgemm", "quantized_attention"])
def test_a_right_rewrite_is_not_undone(family):
    for seed in range(6):
        model, feeds, *_ = getattr(test_microsoft, family)(np.random.default_rng(seed))
        result = onnxfix.apply(model, inputs=[feeds], verify="reference", target="rtx")
        assert result.changes and not result.undone
        assert result.verification.level == "reference"
