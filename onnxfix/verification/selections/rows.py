"""Matches two selections as sets of rows, as far as their scores leave the order open."""

import math
from collections import defaultdict
from collections.abc import Iterator

import numpy as np

from onnxfix.graph import Array
from onnxfix.runtime.inputs.samples import Tensors

_MOST_ROWS = 4096
_MOST_COLUMNS = 64
# Among fewer rows, a few that flip may change everything.
_ENOUGH_ROWS = 16
_LEVELS = np.linspace(0.05, 0.95, 19)


def reorderings(expected: Tensors, actual: Tensors, slack: float) -> Iterator[Tensors]:
    """`actual` as it is, and then with its rows where those of `expected` are.

    Rows lie along the first axis, or the second after a batch. They move in all outputs alike, and
    only among rows whose scores are within `slack` of the largest score of each other.
    """
    yield actual
    for axis in (0, 1):
        groups: dict[tuple[int, ...], list[str]] = defaultdict(list)
        for name, want in expected.items():
            if name in actual and actual[name].shape == want.shape and want.dtype.kind in "biuf":
                groups[want.shape[: axis + 1]] += [name] if want.size and want.ndim > axis else []
        moved: dict[str, Array] = {}
        for lead, names in groups.items():
            if names and 1 < lead[-1] <= _MOST_ROWS:
                moved |= _reordered({name: expected[name] for name in names}, actual, lead, slack)
        if moved:
            yield {**actual, **moved}


def drift(expected: Array, actual: Array | None) -> float:
    """How far the bulk of a selection's numbers has moved, in any order, relative to the largest.

    Rows that come and go hardly change it. It is 0 where there are too few to tell.
    """
    if expected.dtype.kind != "f" or not expected.size or not np.isfinite(expected).all():
        return 0
    if actual is None or not np.isfinite(actual).all():
        return math.inf
    if max(expected.shape[:2], default=0) < _ENOUGH_ROWS:
        return 0
    if not actual.size:
        return math.inf
    moved = np.abs(bulk(expected) - bulk(actual))
    return float(np.median(moved)) / (float(np.abs(expected).max()) or 1)


def bulk(array: Array) -> Array:
    """Its quantiles, which no reordering changes."""
    return np.quantile(array.astype(np.float64), _LEVELS)


def _reordered(expected: Tensors, actual: Tensors, lead: tuple[int, ...], slack: float) -> Tensors:
    shape = (math.prod(lead[:-1]), lead[-1], -1)
    want, got = (
        [_columns(side[name].reshape(shape), expected[name]) for name in expected]
        for side in (expected, actual)
    )
    floats = [
        rows for name, rows in zip(expected, want, strict=True) if expected[name].dtype.kind == "f"
    ]
    if not floats:
        return {}
    tables = zip(*(np.concatenate(side, -1) for side in (want, got, floats)), strict=True)
    orders = np.array([_order(ours, theirs, own, slack) for ours, theirs, own in tables])[..., None]
    return {
        name: np.take_along_axis(actual[name].reshape(shape), orders, 1).reshape(array.shape)
        for name, array in expected.items()
    }


def _columns(rows: Array, like: Array) -> Array:
    largest = float(np.abs(like[np.isfinite(like)]).max(initial=0)) or 1
    few = rows[..., :: math.ceil(rows.shape[-1] / _MOST_COLUMNS)].astype(np.float64)
    return np.nan_to_num(few / largest, posinf=2, neginf=-2)


def _order(want: Array, got: Array, floats: Array, slack: float) -> Array:
    """For each expected row the nearest that is still free. The scores are a column that falls."""
    falls = (np.diff(floats, axis=0) <= slack * np.abs(floats).max(0)).all(0) & (
        floats[0] > floats[-1]
    )
    scores = floats[:, falls]
    if not scores.size:
        return np.arange(len(want))
    reach = slack * np.abs(scores).max(0)
    order, is_free = np.zeros(len(want), np.int64), np.ones(len(want), bool)
    for place, row in enumerate(want):
        is_open = is_free & (np.abs(scores - scores[place]) <= reach).all(1)
        if not is_open.any():
            return np.arange(len(want))
        order[place] = np.where(is_open, ((got - row) ** 2).sum(1), np.inf).argmin()
        is_free[order[place]] = False
    return order
