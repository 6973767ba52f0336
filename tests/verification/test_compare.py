"""Large values, infinities and sequences hide no difference."""

import numpy as np
import pytest

import onnxfix
from onnxfix.verification.compare import EXACT, Difference, difference
from tests.support import parse

INF, NAN = np.inf, np.nan


def gap(expected, actual):
    return difference("y", np.array(expected, np.float32), np.array(actual, np.float32))


@pytest.mark.parametrize("mask", [-1e4, -65504, -1e9, 1e9, -3.4e38, -INF])
def test_a_mask_is_compared_apart_from_the_rest(mask):
    assert gap([mask, 1, 30], [mask, 1.01, 30.3]).error == pytest.approx(0.01, rel=1e-3)
    assert gap([mask, 1, 30], [0, 1, 30]).exceeds(0.5)
    assert gap([mask, 0, 0], [mask, 0, 1]).exceeds(0.5)


def test_masks_of_two_sizes_are_compared_apart_from_each_other():
    assert gap([-1e9, -1e4, 1], [-1e9, -2e4, 1]).error == pytest.approx(1)


def test_ordinary_large_values_stay_together():
    assert not gap([2e4, 9e3, 3e3, 1e-3], [2e4, 9e3, 3e3, 2e-3]).exceeds(EXACT)


@pytest.mark.parametrize(
    ("expected", "actual", "match"),
    [
        (-INF, -INF, True),
        (NAN, NAN, True),
        (-INF, -3.4e38, True),
        (-3.4e38, -INF, True),
        (-INF, INF, False),
        (-INF, -65504, False),
        (-65504, -INF, False),
        (NAN, INF, False),
        (1e31, NAN, False),
        (1e31, 2e31, False),
    ],
)
def test_an_infinity_matches_only_itself_or_a_huge_number_of_its_sign(expected, actual, match):
    assert gap([expected, 1], [actual, 1]).exceeds(EXACT) != match


def test_a_little_noise_does_not_excuse_one_wrong_element():
    noise = Difference(error=5e-5, peak=1e-4)
    assert Difference(error=1e-5, peak=0.05).exceeds(EXACT, noise)
    assert not Difference(error=1.5e-4, peak=3e-4).exceeds(EXACT, noise)


def test_an_empty_sequence_does_not_match_a_full_one():
    text = "g (float[4] x) => (float[4] n, seq(float[4]) y) {{ n = Neg(x) y = {} }}"
    empty, full = (parse(text.format(s)) for s in ("SequenceEmpty()", "SequenceConstruct(x)"))
    assert "original lacks" in onnxfix.verify(empty, full).verification.failure.detail
