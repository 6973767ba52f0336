"""Finds the positions of a model's outputs that a mask marks as padding.

Names and shapes only suggest a mask, so the original is put to a test. One position is changed
while it is masked, and again while it is not. Only the second change may reach the others.
"""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from onnxfix.graph import Array
from onnxfix.runtime.inputs.samples import Tensors, shapes_of
from onnxfix.runtime.inputs.usage import usages

Run = Callable[[Tensors], Tensors]

# Counted from the end, since a cache comes first. A causal model needs a position after it.
_TESTED = -2
_SHORTEST = 3
_SEQUENCES_TRIED = 2
# What reaches other positions, as a share of the change at the tested one.
_SEALED, _OPEN = 1e-5, 1e-4


@dataclass(frozen=True)
class Padding:
    mask: str
    real: int
    """What the mask holds at real positions."""
    axes: dict[str, int]
    """For each output that has the mask's positions, their axis."""

    def counted(self, feeds: Tensors, expected: Tensors) -> dict[str, Array]:
        real = feeds[self.mask] == self.real
        found = {}
        for name, axis in self.axes.items() if real.any() else ():
            if name in expected and _fits(shape := expected[name].shape, axis, real.shape):
                own = real[:, real.shape[1] - shape[axis] :]
                own = own.reshape(*own.shape, *[1] * (len(shape) - 2))
                found[name] = np.moveaxis(own, (0, 1), (_batch_axis(axis), axis))
        return found


def possible_masks(model: ir.Model, samples: Sequence[Tensors]) -> list[str]:
    """The inputs that the graph uses as it would a mask, and that have both values in a sample."""
    names = [
        name
        for name in samples[0]
        if all(s[name].ndim == 2 and _is_binary(s[name]) for s in samples)
        if any(s[name].any() and not s[name].all() for s in samples)
    ]
    used = usages(model, shapes_of(samples[0])) if names else []
    return [usage.name for usage in used if usage.name in names and usage.may_be_mask]


def find_padding(mask: str, samples: Sequence[Tensors], run: Run) -> Padding | None:
    usable = (sample for sample in samples if _sequences(sample, mask))
    feeds = min(usable, key=lambda sample: sample[mask].size, default={})
    sequences = _sequences(feeds, mask)[:_SEQUENCES_TRIED] if feeds else []
    for real, sequence in itertools.product((1, 0), sequences):
        unmasked = np.full_like(feeds[mask], real)
        masked = unmasked.copy()
        masked[0, _TESTED] = not real
        axes = {
            name: axis
            for name, change in _changes(run, {**feeds, mask: masked}, sequence).items()
            for axis in range(change.ndim)
            if _fits(change.shape, axis, masked.shape) and _leak(change, axis) <= _SEALED
        }
        changes = _changes(run, {**feeds, mask: unmasked}, sequence) if axes else {}
        if any(_leak(changes[name], axes[name]) > _OPEN for name in axes if name in changes):
            return Padding(mask, real, axes)
    return None


def _sequences(feeds: Tensors, mask: str) -> list[str]:
    """The inputs that the mask may be about, the longest first."""
    names = [
        name
        for name, array in feeds.items()
        if _fits(array.shape, 1, feeds[mask].shape) and array.shape[1] >= _SHORTEST
        if array.size and not _is_binary(array) and (array[0] != array[0, _TESTED]).any()
    ]
    return sorted(names, key=lambda name: -feeds[name].shape[1])


def _changes(run: Run, feeds: Tensors, sequence: str) -> Tensors:
    """How far each output moves when the tested position takes another's value, if it does."""
    changed = feeds[sequence].copy()
    changed[0, _TESTED] = next(item for item in changed[0] if np.any(item != changed[0, _TESTED]))
    before, after = run(feeds), run({**feeds, sequence: changed})
    with np.errstate(invalid="ignore"):
        gaps = {
            name: np.where(old == after[name], 0, np.abs(old.astype(np.float32) - after[name]))
            for name, old in before.items()
            if name in after and old.shape == after[name].shape and old.dtype.kind in "biuf"
        }
    return {name: gap for name, gap in gaps.items() if gap.any()}


def _leak(change: Array, axis: int) -> float:
    """Infinite for an axis that the change is not on."""
    moved = np.moveaxis(change, (_batch_axis(axis), axis), (0, 1))
    places = moved.reshape(*moved.shape[:2], -1).max(axis=2)
    if places.shape[1] < _SHORTEST or not (own := float(places[0, _TESTED])):
        return np.inf
    places[0, _TESTED] = 0
    return float(places.max()) / own


def _fits(shape: tuple[int, ...], axis: int, mask: tuple[int, ...]) -> bool:
    if len(shape) <= max(axis, 1):
        return False
    return shape[_batch_axis(axis)] == mask[0] and shape[axis] <= mask[1]


def _batch_axis(axis: int) -> int:
    return 0 if axis else 1


def _is_binary(array: Array) -> bool:
    return array.dtype.kind in "biuf" and bool(((array == 0) | (array == 1)).all())
