"""Inputs that look for trouble. Each changes one thing about a sample that is known to run."""

import itertools
import math
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace

import numpy as np
import onnx_ir as ir

from onnxfix.errors import InputError
from onnxfix.graph import Array
from onnxfix.runtime.inputs.generate import Style, generate, integers, padded_mask
from onnxfix.runtime.inputs.samples import Feeds, Tensors
from onnxfix.runtime.inputs.usage import Usage, usages
from onnxfix.settings import Shapes
from onnxfix.sizing.shape_inputs import size_sources
from onnxfix.sizing.solution import Axis, Solution, with_sizes

_SCALES = (2.0**-5, 2.0**5)
_FAR_SCALES = (2.0**-10, 2.0**10, 2.0**-20, 2.0**20, 0)
_MOST_OF_A_KIND = 8
_LARGEST_SIZE_TRIED = 4096
_FEWEST_ROWS = 7
_FRESH_SEED = 2
# tf2onnx invents a new symbol for each dimension, even for ones that must be equal.
_ANONYMOUS = re.compile(r"unk__\d+|.*:\d+")


@dataclass(eq=False)
class Variation:
    change: str
    """Completes the words "with ..."."""
    feeds: Feeds
    is_resized: bool = False
    """Its shapes lie outside those of the samples, and so outside the engine's profile."""
    is_corner: bool = False
    """It has the smallest sizes that work, which the profile reaches if the candidate is right."""
    is_scaled: bool = False
    scale: float = 1
    """What its floats were multiplied by, if all by the same."""
    may_mask_a_whole_row: bool = False
    """A causal mask then leaves padded positions nothing to attend to, and they hold garbage."""
    expected: Tensors = field(default_factory=dict)

    @property
    def is_empty(self) -> bool:
        return self.is_resized and any(array.size == 0 for array in self.feeds.values())


class Varier:
    """There is no `solution` when the user has said which sizes matter, and then none changes."""

    def __init__(
        self, model: ir.Model, base: Variation, style: Style, solution: Solution | None
    ) -> None:
        self._model, self._base, self._style, self._scale = model, base.feeds, style, base.scale
        self._shapes = {name: array.shape for name, array in base.feeds.items()}
        self._usages = [u for u in usages(model, self._shapes) if u.dtype != ir.DataType.STRING]
        self._groups = _axis_groups(solution)[:_MOST_OF_A_KIND] if solution else []
        self._solution = solution
        self._rng = np.random.default_rng(_FRESH_SEED)
        sizes = {value.name for value in size_sources(model)}
        self._floats = [
            usage
            for usage in self._usages
            if usage.dtype.is_floating_point() and not usage.is_mask
            if usage.name not in sizes or math.prod(usage.shape) > _MOST_OF_A_KIND
        ]

    def widened(self, larger: Feeds) -> Iterator[Variation]:
        """With the `larger` sample's size for each axis of 1, at which many faults are hidden."""
        axes = (axis for group in self._groups for axis in group)
        return self._resized(
            {(n, a): larger[n].shape[a] for n, a in axes if self._shapes[n][a] == 1}
        )

    def standard(self) -> Iterator[Variation]:
        """The most telling come first."""
        yield Variation("other values", self._fresh(self._shapes, _FRESH_SEED + 2))
        yield from self._flags()
        yield from self._masks()
        yield from self._sizes(1)
        yield from self._integers()
        yield from self._scaled(_SCALES)
        every = [axis for group in self._groups for axis in group]
        yield from self._resized(dict.fromkeys(every, 1))
        looks_up = any(usage.is_index and not usage.indexes_weights for usage in self._usages)
        least = _FEWEST_ROWS if looks_up else 0
        for extra in (1, 2):  # sizes that the strides do not divide
            grown = {(n, a): max(self._shapes[n][a] + extra, least) for n, a in every}
            yield from self._resized(grown)
        yield from self._sizes(0)

    def quieter(self) -> Iterator[Variation]:
        return self._scaled(scale for scale in (*_SCALES, *_FAR_SCALES) if 0 < scale < 1)

    def far_scales(self) -> Iterator[Variation]:
        return self._scaled(_FAR_SCALES)

    def around(self, thresholds: list[float], tested: set[str | None]) -> Iterator[Variation]:
        """Values and sizes on each side of the thresholds. The `tested` inputs go first."""
        near = list(dict.fromkeys(t + step for t in (*thresholds, 0) for step in (0, 1, -1)))
        for usage in (usage for usage in self._usages if usage.name in tested):
            yield from self._extremes(usage, near)
        yield from self.sizes_near(thresholds)

    def sizes_near(self, thresholds: list[float]) -> Iterator[Variation]:
        for size in dict.fromkeys(t + step for t in thresholds for step in (0, 1, -1)):
            if isinstance(size, int) and 1 < size <= _LARGEST_SIZE_TRIED:
                yield from self._sizes(size)

    def _extremes(self, usage: Usage, numbers: list[float]) -> Iterator[Variation]:
        if usage in self._floats:
            magnitudes = np.abs(self._base[usage.name].astype(float))
            for scale in (1, -1, 2**10, -(2**10), 2**-10, -(2**-10)):
                yield self._with(usage, magnitudes * scale, f"of one sign, times {scale:g}")
        for number in (number for number in numbers if _fits(usage, number)):
            yield self._with(usage, np.full(usage.shape, number), f"all {number:g}")

    def _flags(self) -> Iterator[Variation]:
        flags = [u for u in self._usages if _is_bool(u) and math.prod(u.shape) == 1]
        if 2 ** len(flags) <= _MOST_OF_A_KIND:
            settings = list(itertools.product((False, True), repeat=len(flags)))
        else:
            alone = np.eye(len(flags), dtype=bool)[:_MOST_OF_A_KIND]
            settings = [tuple(row) for row in (*alone, *~alone)]
        for setting in settings:
            chosen = {u.name: np.full(u.shape, on) for u, on in zip(flags, setting, strict=True)}
            change = ", ".join(f"{name!r} {str(on.item()).lower()}" for name, on in chosen.items())
            yield Variation(change, self._base | chosen)

    def _masks(self) -> Iterator[Variation]:
        for usage in [u for u in self._usages if u.may_be_mask][:_MOST_OF_A_KIND]:
            padded = padded_mask(usage.shape, self._rng)
            left = self._with(usage, padded[..., ::-1], "padded on the left")
            yield replace(left, may_mask_a_whole_row=True)
            yield self._with(usage, np.ones(usage.shape), "all ones")
            if not usage.is_mask or self._style == "ones":
                yield self._with(usage, padded, "padded on the right")

    def _integers(self) -> Iterator[Variation]:
        chosen = (u for u in self._usages if u.dtype.is_integer() and not u.is_mask)
        for usage in [u for u in chosen if not u.has_unknown_rules][:_MOST_OF_A_KIND]:
            drawn = integers(usage, self._rng)
            ends = [usage.table_size - 1, 0] if usage.table_size else []
            landmarks = [number for number in (*usage.compared_with, *ends) if _fits(usage, number)]
            if drawn.size == 1:
                beside = (number + step for number in usage.compared_with for step in (1, -1))
                for number in (*landmarks, *(n for n in beside if _fits(usage, n))):
                    yield self._with(usage, np.full(usage.shape, number), f"at {number}")
            elif landmarks:
                places = self._rng.permutation(drawn.size)[: min(len(landmarks), drawn.size // 2)]
                drawn.flat[places] = landmarks[: len(places)]
            yield self._with(usage, drawn, "redrawn")
            for low, high in _other_ranges(usage):
                values = self._rng.permutation(np.resize(np.arange(low, high)[::-1], drawn.size))
                yield self._with(usage, values.reshape(usage.shape), f"from {low} to {high - 1}")

    def _scaled(self, scales: Iterable[float]) -> Iterator[Variation]:
        for scale in scales if self._floats else ():
            total = scale * self._scale
            feeds = self._times(self._base, scale)
            yield Variation(f"floats times {total:g}", feeds, is_scaled=True, scale=total)

    @np.errstate(invalid="ignore")  # an infinity times zero
    def _times(self, feeds: Feeds, scale: float) -> Feeds:
        return feeds | {u.name: _as(u, feeds[u.name].astype(float) * scale) for u in self._floats}

    def _sizes(self, size: int) -> Iterator[Variation]:
        for group in self._groups:
            yield from self._resized(dict.fromkeys(group, size))

    def _resized(self, sizes: dict[Axis, int]) -> Iterator[Variation]:
        shapes = with_sizes(self._shapes, sizes)
        shapes = self._solution.with_ties(shapes) if self._solution else shapes
        changed = [name for name in shapes if shapes[name] != self._shapes[name]]
        if not changed or any(size < 0 for shape in shapes.values() for size in shape):
            return
        try:
            feeds = self._fresh(shapes)
        except InputError:  # too large
            return
        yield Variation(_describe(shapes, changed), feeds)

    def _fresh(self, shapes: Shapes, seed: int = _FRESH_SEED) -> Feeds:
        """The base's settings stay, since others may not run or may take another branch."""
        settings = {
            u.name: self._base[u.name]
            for u in self._usages
            if u not in self._floats and not u.is_index and not u.longest_sequence
            if u.shape == shapes[u.name] and math.prod(u.shape) == 1
        }
        return self._times(generate(self._model, shapes, seed, self._style), self._scale) | settings

    def _with(self, usage: Usage, values: Array, change: str) -> Variation:
        feeds = self._base | {usage.name: _as(usage, values)}
        return Variation(f"{usage.name!r} {change}", feeds, is_scaled=usage in self._floats)


def corner_at(model: ir.Model, shapes: Shapes, sample: Feeds, style: Style) -> Variation | None:
    """Small inputs whose shape stays are settings, and keep the sample's values."""
    kept = {n: a for n, a in sample.items() if a.shape == shapes[n] and a.size <= _MOST_OF_A_KIND}
    try:
        feeds = generate(model, shapes, _FRESH_SEED, style) | kept
    except InputError:  # too large
        return None
    changed = [name for name in shapes if shapes[name] != sample[name].shape]
    return Variation(_describe(shapes, changed), feeds, is_corner=True)


def _describe(shapes: Shapes, changed: list[str]) -> str:
    return ", ".join(f"{name!r} of shape {list(shapes[name])}" for name in changed[:2])


def _axis_groups(solution: Solution) -> list[list[Axis]]:
    """The axes that change together, and then each of those that no name ties to the rest."""
    groups: dict[str, list[Axis]] = {}
    for axis, name in solution.axes.items():
        if not solution.is_derived(axis):
            is_unnamed = _ANONYMOUS.fullmatch(called := solution.names[name])
            groups.setdefault(f"axis {axis[1]}" if is_unnamed else called, []).append(axis)
    untied = (axes for key, axes in groups.items() if key.startswith("axis ") and len(axes) > 1)
    return [*groups.values(), *([axis] for axes in untied for axis in axes)]


def _other_ranges(usage: Usage) -> list[tuple[int, int]]:
    """For integers whose valid values the graph does not show, and indices from the end."""
    if usage.longest_sequence is not None or (usage.table_size and usage.indexes_weights):
        return []
    if usage.table_size:
        return [(-min(usage.table_size, 4), 0)] if usage.dtype.is_signed() else []
    from_the_end = usage.is_index and not usage.indexes_weights and usage.dtype.is_signed()
    return [(int(usage.is_count), high) for high in (2, 3, 4, 8)] + [(-2, 0)] * from_the_end


def _is_bool(usage: Usage) -> bool:
    return usage.dtype == ir.DataType.BOOL


def _fits(usage: Usage, number: float) -> bool:
    if _is_bool(usage):
        return number in (0, 1)
    if usage.is_count and usage.dtype.is_integer():
        return 0 <= number <= min(_LARGEST_SIZE_TRIED, int(usage.dtype.max))
    return float(usage.dtype.min) <= number < float(usage.dtype.max)


def _as(usage: Usage, values: Array) -> Array:
    with np.errstate(all="ignore"):
        return np.asarray(values).astype(usage.dtype.numpy())
