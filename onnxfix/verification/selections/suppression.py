"""Checks that the boxes which a candidate kept are a fair result of NonMaxSuppression."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from onnxfix.graph import Array


@dataclass(frozen=True)
class Margins:
    """What lies within them of a threshold, or of another score, may go either way."""

    overlap: float
    score: float | None
    """Relative to the score. With None, even equal scores must keep their order."""


def suppression_fault(
    operands: Sequence[Array | None], is_centred: bool, kept: Array, margins: Margins
) -> str | None:
    """What is wrong with the rows `kept`, for the node's five inputs."""
    boxes, scores, *settings = operands
    assert boxes is not None and scores is not None
    most, overlap, least = (
        default if given is None or not given.size else given.item(0)
        for given, default in zip(settings, (0, 0, -math.inf), strict=True)
    )
    if kept.shape[1:] != (3,) or (kept < 0).any() or (kept >= scores.shape).any():
        return "keeps a box that does not exist"
    lanes = kept[:, 0] * scores.shape[1] + kept[:, 1]
    if (np.diff(lanes) < 0).any():
        return "does not list its boxes class by class"
    for number, (batch, label) in enumerate(np.ndindex(scores.shape[:2])):
        lane = _Lane(_corners(boxes[batch], is_centred), scores[batch, label], least, margins)
        if fault := lane.follow(kept[lanes == number, 2], max(most, 0), overlap):
            return fault
    return None


class _Lane:
    """One class of one image. A box that `must` be kept in its turn also `may` be."""

    def __init__(self, corners: Array, scores: Array, least: float, margins: Margins) -> None:
        self._corners, self._margins = corners, margins
        self._scores = scores.astype(np.float64)
        self._slack = np.abs(np.nan_to_num(self._scores, posinf=0, neginf=0)) * (margins.score or 0)
        self._must = self._scores - self._slack > least
        self._may = ~(self._scores + self._slack < least)

    def follow(self, kept: Array, most: float, overlap: float) -> str | None:
        if len(kept) > most:
            return f"keeps {len(kept)} boxes of a class, where {most} is the limit"
        for box in kept:
            if not self._may[box]:
                return f"keeps box {box}, which should be dropped"
            if (best := self._best()) is not None and self._goes_before(best, box):
                return f"takes box {box} in place of box {best}"
            self._must[box] = self._may[box] = False
            left = np.flatnonzero(self._may)
            shares = _overlaps(self._corners[box], self._corners[left])
            self._must[left[shares > max(overlap - self._margins.overlap, 0)]] = False
            self._may[left[shares > overlap + self._margins.overlap]] = False
        if len(kept) < most and (best := self._best()) is not None:
            return f"drops box {best}, which should be kept"
        return None

    def _best(self) -> int | None:
        left = np.flatnonzero(self._must)
        return int(left[self._scores[left].argmax()]) if left.size else None

    def _goes_before(self, best: int, box: int) -> bool:
        if self._margins.score is None and self._scores[best] == self._scores[box]:
            return best < box
        return bool(self._scores[best] - self._slack[best] > self._scores[box])


def _corners(boxes: Array, is_centred: bool) -> Array:
    first, second = np.split(boxes.astype(np.float64), 2, axis=-1)
    if is_centred:
        return np.concatenate([first - second / 2, first + second / 2], -1)
    return np.concatenate([np.minimum(first, second), np.maximum(first, second)], -1)


@np.errstate(all="ignore")
def _overlaps(box: Array, others: Array) -> Array:
    """Intersection over union. It is NaN, and so over no threshold, for two empty boxes."""
    sides = np.minimum(box[2:], others[:, 2:]) - np.maximum(box[:2], others[:, :2])
    shared = np.maximum(sides[:, 0], 0) * np.maximum(sides[:, 1], 0)
    areas = (others[:, 2] - others[:, 0]) * (others[:, 3] - others[:, 1])
    return np.asarray(shared / (np.prod(box[2:] - box[:2]) + areas - shared))
