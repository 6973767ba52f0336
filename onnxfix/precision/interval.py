"""What is known, or has to be assumed, about the values in one tensor."""

import math
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from numpy.typing import ArrayLike

from onnxfix.graph import Array

FP16_LARGEST = 65504.0
ROOMY = 60000.0
"""The largest magnitude that is planned for, which leaves room for rounding on the way."""
ASSUMED_HEADROOM = 512
_MAX_BOUND_ELEMENTS = 1 << 14
# Worst cases multiply, so after more products than this a bound that is too large means nothing.
_MEANINGFUL_DEPTH = 2


@dataclass(frozen=True)
class Ball:
    """Along the last axis the tensor is `gain * u + offset`, where u is no longer than 1."""

    gain: Array
    offset: Array


@dataclass(frozen=True)
class Interval:
    low: Array
    high: Array
    """Both broadcast to the tensor, so that each channel can have bounds of its own."""
    typical: float
    """An estimate of the root mean square."""
    proved: bool
    """Whether the bounds hold for every input, in exact arithmetic."""
    depth: int = 0
    """How many products lie between here and a norm or a saturating function."""
    ball: Ball | None = None
    simplex: bool = False
    """The elements along the last axis are weights that sum to at most 1."""
    mask: bool = False
    """It holds huge constants that stand for infinity."""

    @cached_property
    def magnitude(self) -> Array:
        return np.maximum(np.abs(self.low), np.abs(self.high))

    @cached_property
    def peak(self) -> float:
        return float(self.magnitude.max(initial=0))

    def flattened(self) -> "Interval":
        """Only the overall bounds, which still hold after the elements have moved."""
        low, high = np.asarray(self.low.min()), np.asarray(self.high.max())
        return replace(self, low=low, high=high, ball=None, simplex=False)

    def along_last_axis(self) -> "Interval":
        """The bounds that still hold after a reshape that keeps the last axis."""
        leading = [tuple(range(bound.ndim - 1)) for bound in (self.low, self.high)]
        return replace(self, low=self.low.min(leading[0]), high=self.high.max(leading[1]))


def bounded(low: ArrayLike, high: ArrayLike, typical: float, *sources: Interval) -> Interval:
    """Bounds that follow from those of `sources`. With no sources they hold unconditionally."""
    low, high = np.asarray(low, float), np.asarray(high, float)
    found = Interval(
        np.where(np.isnan(low), -np.inf, low),
        np.where(np.isnan(high), np.inf, high),
        math.inf if math.isnan(typical) else float(typical),
        proved=all(source.proved for source in sources),
        depth=max((source.depth for source in sources), default=0),
        mask=any(source.mask for source in sources),
    )
    found = found.flattened() if max(low.size, high.size) > _MAX_BOUND_ELEMENTS else found
    return replace(found, typical=min(found.typical, found.peak))


def assumed(typical: float) -> Interval:
    """A guessed interval, for a tensor that nothing bounds."""
    reach = np.asarray(ASSUMED_HEADROOM * (typical if math.isfinite(typical) else math.inf))
    return Interval(-reach, reach, typical, proved=False)


def proved_if(holds: object, found: Interval) -> Interval:
    """The same bounds, which are only an assumption unless something `holds`."""
    return found if holds else replace(found, proved=False)


def trusted(worst_case: Interval) -> Interval:
    """A product's worst case where it says something, and otherwise an assumption."""
    telling = worst_case.peak <= ROOMY or worst_case.depth <= _MEANINGFUL_DEPTH
    if worst_case.proved and telling and math.isfinite(worst_case.peak):
        return worst_case
    guess = assumed(worst_case.typical)
    low, high = np.maximum(worst_case.low, guess.low), np.minimum(worst_case.high, guess.high)
    return replace(guess, low=np.minimum(low, high), high=np.maximum(low, high))
