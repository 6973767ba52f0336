"""The sizes that meet a set of demands, found by trying many at once."""

import itertools
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from onnxfix.graph import Array
from onnxfix.sizing.demands import Demand
from onnxfix.sizing.formulas import Evaluation, Formula, Point

Sizes = dict[str, int]
"""One size for each free dimension."""

_NEAR = 4096
_FAR = 1 << 19
_LARGEST = 1 << 30
_GRID = np.union1d(np.arange(65), np.arange(64, 2049, 8))
_ROUND_ENOUGH = 256


@dataclass(frozen=True)
class Limits:
    """Every size from `least` to `most` works, in steps of `step`. Some between them may too."""

    least: int
    most: int | None
    step: int | None
    """None where the sizes that work follow no such pattern."""

    def floor(self, size: int) -> int:
        """The largest of the sizes up to `size`, or else the least."""
        room = max(min(size, size if self.most is None else self.most) - self.least, 0)
        return self.least + (room - room % self.step if self.step else 0)

    @property
    def is_narrow(self) -> bool:
        """Strides hide a few pixels more or less, so one baked size shows as a short range."""
        return self.most is not None and self.most < 2 * self.least


class Space:
    def __init__(
        self, demands: Iterable[Demand], start: Sizes, batches: Collection[str] = ()
    ) -> None:
        """Demands that cannot be met are `unmet`, and ignored from then on."""
        self.demands, self._batches = list(demands), batches
        self.unmet: list[Demand] = []
        self.base = dict(start)
        """A point that meets all the other demands."""
        while (broken := self.broken(self.base)) is not None:
            if (mended := self._mended(broken)) is None:
                self.demands.remove(broken)
                self.unmet.append(broken)
            self.base = mended or self.base

    @cached_property
    def smallest(self) -> Sizes:
        return self.near(dict.fromkeys(self.base, 0))

    def broken(self, point: Point) -> Demand | None:
        number = Evaluation(point)
        return next((demand for demand in self.demands if not demand.holds(number)), None)

    def within(self, ranges: Iterable[tuple[Formula, int | None, int | None]]) -> "Space":
        """With a least and a most for each of some formulas."""
        start = dict(self.smallest)
        bounds = dict.fromkeys(demand for demand in self.demands if demand.node is None)
        for formula, low, high in ranges:
            bounds[Demand("at least", formula, low or 0)] = None
            bounds[Demand("at least", _LARGEST * 2 if high is None else high, formula)] = None
            if (name := getattr(formula, "name", None)) in start:
                start[name] = int(np.clip(start[name], low, _LARGEST if high is None else high))
        return Space(bounds | dict.fromkeys(self.demands), start, self._batches)

    def near(self, wanted: Mapping[str, int], start: Sizes | None = None) -> Sizes:
        """The closest point that works, reached from a `start` that does. The first go first."""
        point = {**(start or self.base), **wanted}
        if self.broken(point) is None:
            return point
        point = dict(start or self.base)
        for name in (*wanted, *wanted):
            around = np.arange(max(wanted[name] - _NEAR, 0), wanted[name] + _NEAR)
            sizes = np.append(around, np.linspace(point[name], wanted[name], _NEAR, dtype=int))
            sizes = sizes[self._works(point, name, sizes)]
            # Between two that are as near, the larger is the better test.
            point[name] = int(sizes[np.abs(sizes - wanted[name] - 0.25).argmin()])
        return point

    def limits(self, name: str, point: Sizes) -> Limits:
        """Of one dimension, while the others stay at `point`, which must work."""
        sizes = np.arange(max(_NEAR, 3 * point[name]))
        working = sizes[self._works(point, name, sizes)]
        if not working.size:
            return Limits(point[name], point[name], None)
        first, last = int(working[0]), int(working[-1])
        is_bounded = last < sizes[-1] * 0.7
        for step in range(1, min(max(last - first, 1), _NEAR // 4) + 1):
            for least in (-(-first // step) * step, first):
                steps = np.arange(least, last + 1, step)
                if np.isin(steps[:4], working).all() and np.isin(steps, working).all():
                    most = int(steps[-1]) if is_bounded else self._most(point, name, steps)
                    return Limits(least, most, step)
        return Limits(first, last if is_bounded else None, None)

    def _most(self, point: Sizes, name: str, steps: Array) -> int | None:
        """Follows evenly spaced sizes that work beyond those that were tried."""
        low, step = int(steps[-1]), int(steps[-1] - steps[-2]) if steps.size > 1 else 0
        count = _FAR * 4 // max(step, 1)
        if not step or self._works(point, name, np.array([low + count * step])).all():
            return None
        while count > 1:
            count = -(-count // 2)
            if self._works(point, name, np.array([low + count * step])).all():
                low += count * step
        return low

    def _works(self, point: Sizes, name: str, sizes: Array) -> Array:
        number, works = Evaluation({**point, name: sizes}), np.ones(sizes.shape, bool)
        for demand in self.demands:
            if name in demand.axes:
                works &= demand.holds(number)
        return works

    def _mended(self, broken: Demand) -> Sizes | None:
        """The move that meets `broken`, the demands before it, and the most of the rest."""
        needed = self.demands.index(broken) + 1
        best: tuple[int, Sizes | None] = (0, None)
        for move in self._moves([name for name in self.base if name in broken.axes]):
            number, shape = Evaluation({**self.base, **move}), next(iter(move.values())).shape
            met: Any = np.ones(shape, int)
            for demand in self.demands[:needed]:
                met = met * demand.holds(number)
            if not met.any():
                continue
            kept = {name: sizes[met > 0] for name, sizes in move.items()}
            number, met = Evaluation({**self.base, **kept}), met[met > 0] * needed
            met = met + sum(demand.holds(number) for demand in self.demands[needed:])
            if met.max() > best[0]:
                best = int(met.max()), self._roundest(kept, met)
            if best[0] == len(self.demands):
                break
        return best[1]

    def _moves(self, names: Sequence[str]) -> Iterator[dict[str, Array]]:
        batches = [name for name in names if name in self._batches]
        others = [name for name in names if name not in self._batches]
        groups = dict.fromkeys(filter(None, [tuple(others), *((name,) for name in names)]))
        for group in groups:
            yield dict.fromkeys(group, np.arange(_NEAR + 1))
        first, second = (sizes.ravel() for sizes in np.meshgrid(_GRID, _GRID, indexing="ij"))
        if batches and others:
            yield dict.fromkeys(batches, first) | dict.fromkeys(others, second)
        for one, other in itertools.islice(itertools.combinations(others, 2), 3):
            yield {one: first, other: second}
        for group in itertools.islice(groups, 3):
            yield dict.fromkeys(group, np.arange(_FAR))

    def _roundest(self, move: dict[str, Array], met: Array) -> Sizes:
        """People export at 224 rather than at 239, though a stride of 16 makes both work."""
        roundness = np.min([np.minimum(s & -s, _ROUND_ENOUGH) for s in move.values()], axis=0)
        distance = sum(np.abs(sizes - self.base[name]) for name, sizes in move.items())
        chosen = np.lexsort(np.array([distance, -roundness, -met]))[0]
        return self.base | {name: int(sizes[chosen]) for name, sizes in move.items()}
