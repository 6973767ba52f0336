"""The check of a NonMaxSuppression's result, against onnxruntime's own."""

import numpy as np
import pytest

from onnxfix.verification.selections.suppression import Margins, suppression_fault
from tests.support import at_opset, run

STRICT, OPEN = Margins(1e-4, None), Margins(1e-4, 0)


def suppressed(seed, is_centred=False):
    """The operands and the result. Many scores are equal, and some boxes are empty or flipped."""
    rng = np.random.default_rng(seed)
    operands = {
        "boxes": rng.integers(0, 8, (2, 30, 4)).astype("f"),
        "scores": rng.integers(-3, 9, (2, 3, 30)).astype("f"),
        "most": np.array([(5, 99)[seed % 2]]),
        "overlap": np.float32([(0, 0.25, 0.5)[seed % 3]]),
        "least": np.float32([seed % 4 - 2]),
    }
    text = f"""g (float[2,30,4] boxes, float[2,3,30] scores, int64[1] most, float[1] overlap,
        float[1] least) => (int64[K,3] y) {{ y = NonMaxSuppression
        <center_point_box={int(is_centred)}>(boxes, scores, most, overlap, least) }}"""
    return list(operands.values()), run(at_opset(17, text), operands)[0]


@pytest.mark.parametrize("is_centred", [False, True])
def test_onnxruntime_is_fair(is_centred):
    for seed in range(12):
        operands, kept = suppressed(seed, is_centred)
        assert suppression_fault(operands, is_centred, kept, STRICT) is None


@pytest.mark.parametrize(
    ("change", "fault"),
    [
        (lambda kept: kept[:-1], "drops box"),
        (lambda kept: np.vstack([kept, kept[-1:]]), "should be dropped"),
        (lambda kept: kept[::-1], "class by class"),
        (lambda kept: kept + 30, "does not exist"),
        (lambda kept: kept[:, :2], "does not exist"),
    ],
)
def test_a_changed_result_is_not(change, fault):
    operands, kept = suppressed(3)
    assert fault in suppression_fault(operands, False, change(kept), OPEN)


def test_equal_scores_keep_their_order_only_when_that_is_asked():
    boxes, scores = np.float32([[[0, 0, 1, 1]] * 2]), np.float32([[[1, 1]]])
    operands, second = [boxes, scores, np.array([2]), None, None], np.array([[0, 0, 1]])
    assert suppression_fault(operands, False, second, OPEN) is None
    assert suppression_fault(operands, False, second, STRICT) == "takes box 1 in place of box 0"
