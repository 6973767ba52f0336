"""Chooses the sizes that a model is run at, and the bounds of its engine's profile."""

import itertools
import math
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import onnx_ir as ir

from onnxfix.graph.io.stamp import recorded_reshaping
from onnxfix.runtime.inputs.generate import MAX_GENERATED_ELEMENTS
from onnxfix.settings import Settings, Shapes
from onnxfix.sizing.baking import folded_batch
from onnxfix.sizing.formulas import Evaluation, axes_in
from onnxfix.sizing.request import Given, Request, given_ranks
from onnxfix.sizing.solution import solve, with_sizes
from onnxfix.sizing.space import Sizes
from onnxfix.sizing.volumes import MAX_VOLUME, Volumes, shrunk

_MAX_STRIDE = 512
_COMFORTABLE_BYTES = 2 << 30
_ASSUMED_MEMORY = 16 << 30
# An example profile reaches these sizes, unless a tensor would then have more elements than this.
_EXAMPLE_SIDE, _EXAMPLE_TOKENS, _EXAMPLE_CONTEXT, _EXAMPLE_BATCH = 512, 128, 2048, 8
_EXAMPLE_ELEMENTS = 1 << 28
_MOST_MAXIMA = 3


@dataclass(frozen=True)
class _Rung:
    batch: int
    other: int
    step: int = 0
    """Added for each further dimension, so that mixing two of them up shows."""


class SizeChoice:
    """Raises `InputError` for given sizes that the model does not take."""

    def __init__(self, model: ir.Model, settings: Settings, real: Sequence[Shapes] = ()) -> None:
        """`real` has the shapes of all the user's samples."""
        ranks = {name: len(shape) for shapes in real[:1] for name, shape in shapes.items()}
        self.solution = solve(model, ranks | given_ranks(settings))
        self.request, self._real = Request(self.solution, settings), real
        self._volumes, self._freed = Volumes(self.solution), recorded_reshaping(model).batch

    def attempts(self) -> Iterator[list[Shapes]]:
        """Sets of shapes to try, best first. The graph may not show all that the model needs."""
        tried = []
        for shapes in self._attempts():
            if (distinct := _distinct(shapes)) not in tried:
                tried.append(distinct)
                yield distinct

    def was_foreseen(self, shapes: list[Shapes]) -> bool:
        """Whether they are among the first attempts, so that the solver seems to be right."""
        return shapes in itertools.islice(self.attempts(), 2 if self.request.is_given else 1)

    def corners(self, ran: Sequence[Shapes]) -> Iterator[list[Shapes]]:
        """For the dimensions that were given no minimum, the smallest sizes that should work.

        Each list has fallbacks after the first. A decoder also gets a prompt and a one-token step.
        """
        solution, request = self.solution, self.request
        points = [solution.point_of(shapes) for shapes in ran]
        usual = {name: min(point[name] for point in points) for name in solution.free}
        least = self._open(request.low, {n: limits.least for n, limits in solution.limits.items()})
        least = {name: size for name, size in least.items() if name not in self._baked}
        batches = {name: size for name, size in least.items() if name in solution.batches}
        caches = {name: size for name, size in least.items() if name in solution.caches}
        groups = [least]
        if solution.caches:
            one_token = {name: size for name, size in least.items() if name not in caches}
            groups += [batches | caches, one_token]
        for group in groups:
            grown = (
                {n: min(max(size, 1) * factor, usual[n]) for n, size in group.items()} | batches
                for factor in (1, 2, 4, 16, 1 << 20)
            )
            wanted = (request.space.near(usual | sizes) for sizes in (group, *grown))
            smaller = (point for point in wanted if any(point[n] < usual[n] for n in usual))
            yield _distinct(map(solution.at, smaller))

    def bounds(
        self, ran: Sequence[Shapes], is_generous: bool = False
    ) -> dict[str, list[list[int]]]:
        """Each input's min, opt and max: what was given, what `ran`, and the real samples.

        A generous example reaches further, to sizes that users are likely to want.
        """
        solution, request, seen = self.solution, self.request, [*self._real, *ran]
        last = solution.point_of(ran[-1])
        points = [solution.point_of(shapes) for shapes in seen]
        low, high = ({n: pick(p[n] for p in points) for n in solution.free} for pick in (min, max))
        low |= request.bounds_of(request.low)
        high |= request.bounds_of(request.high)
        usual = ran[-1]
        if request.usual:
            usual = request.completed(request.usual, last | request.bounds_of(request.high))
        elif request.high and request.objection(request.high) is None and self._fits(high):
            usual = request.completed(request.high, last)
        if is_generous and not self._real and solution.run.is_complete:
            high = self._generous(high)
        # Sums of extremes need not be extremes that occur, but TensorRT wants them consistent.
        rows = [
            with_sizes(solution.at(low), request.low),
            with_sizes(solution.at(high), request.high),
        ]
        return {
            name: [
                [*map(min, zip(*(s[name] for s in (rows[0], usual, *seen)), strict=False))],
                list(usual[name]),
                [*map(max, zip(*(s[name] for s in (rows[1], usual, *seen)), strict=False))],
            ]
            for name in usual
        }

    def examples(self) -> list[str]:
        """The dimensions whose largest size nobody gave."""
        request = self.request
        names = self._open(request.usual | request.high, dict.fromkeys(self.solution.free, 0))
        shown = (self.solution.names[name] for name in names if name not in self._baked)
        return [] if self._real else list(dict.fromkeys(shown))

    def excess(self, shapes: Shapes) -> str | None:
        """Why this machine should not try to run the model at these shapes."""
        has_pages = "SC_PHYS_PAGES" in getattr(os, "sysconf_names", ())
        memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") if has_pages else 0
        needed = self._volumes.memory(self.solution.space.base | self.solution.point_of(shapes))
        if needed <= (memory or _ASSUMED_MEMORY):
            return None
        return f"at these sizes it needs about {needed / 2**30:.0f} GiB of memory"

    def shortfall(self, ran: Sequence[Shapes]) -> str | None:
        """A note, if no comparison reached a maximum that was given."""
        for (name, axis), size in self.request.high.items():
            if (reached := max(shapes[name][axis] for shapes in ran)) < size:
                called = self.solution.names[self.solution.axes[name, axis]]
                return f"The profile reaches {called} = {size}; the comparisons reach {reached}."
        return None

    def only_at_one(self, ran: Sequence[Shapes]) -> list[str]:
        """The lengths that were never more than 1, although they may be."""
        solution, points = self.solution, [self.solution.point_of(shapes) for shapes in ran]
        names = self._open(self.request.usual | self.request.high, points[0])
        return [
            solution.names[name]
            for name in names
            if name not in solution.batches and name not in self._baked
            if all(point[name] <= 1 for point in points)
        ]

    def _attempts(self) -> Iterator[list[Shapes]]:
        solution, request = self.solution, self.request
        for small, large in self._ladder():
            if request.is_given:
                for is_literal in (True, False):
                    yield self._requested(self._wanted(small), self._wanted(large), is_literal)
            else:
                points = (self._near(self._wanted(rung)) for rung in (small, large))
                yield [solution.at(self._affordable(point)) for point in points]
        # What follows does without the solver, in case it has missed something.
        bounds = [given for given in (request.low, request.high, request.usual) if given]
        if len({name for given in bounds for name, _ in given}) > 1:  # they may be independent
            subsets = [bounds, *([given] for given in reversed(bounds))]
            subsets = subsets[:2] if request.usual else subsets
        else:
            subsets = [bounds] if bounds else []
        for subset, (small, _) in itertools.product(subsets, self._ladder()):
            otherwise = self._affordable(self._near(self._wanted(small)))
            yield [request.completed(given, otherwise) for given in subset]
        for rungs in () if bounds else self._ladder():
            if all(self._is_comfortable(self._wanted(rung)) for rung in rungs):
                yield [solution.at(self._wanted(rung)) for rung in rungs]

    def _requested(self, small: Sizes, large: Sizes, is_literal: bool) -> list[Shapes]:
        solution, request = self.solution, self.request
        if self._freed:
            small |= {name: large[name] for name in solution.batches}
        inside: list[Shapes] = (
            []
            if request.space.unmet
            else [solution.at(self._affordable(request.space.near(small)))]
        )
        for given, otherwise in (
            (request.low, small),
            (request.high, large),
            (request.usual, large),
        ):
            inside += self._points_for(given, otherwise, is_literal) if given else []
        return inside

    def _points_for(self, given: Given, otherwise: Sizes, is_literal: bool) -> list[Shapes]:
        """The given sizes if they go together and fit in memory, or else the nearest that do.

        Unless it `is_literal`, they must also meet what the graph only prefers.
        """
        solution, request = self.solution, self.request
        if not request.space.unmet:
            otherwise = request.space.near(otherwise)
        shapes = request.completed(given, otherwise)
        point = solution.point_of(shapes)
        is_inside = all(
            request.low.get(axis, 0) <= shapes[axis[0]][axis[1]] <= request.high.get(axis, math.inf)
            for axis in solution.axes
        )
        is_wanted = is_inside and (is_literal or not request.space.broken(point))
        if request.space.unmet or (is_wanted and request.objection(given) is None):
            is_kept = request.space.unmet or self._is_comfortable(point)
            return [shapes if is_kept else solution.at(self._affordable(point))]
        wanted = request.bounds_of(given)
        firsts = sorted(wanted, key=solution.batches.__contains__)[:_MOST_MAXIMA]
        points = (self._near({name: 0} | otherwise | wanted) for name in firsts)
        return [solution.at(self._affordable(point)) for point in points]

    def _near(self, wanted: Sizes) -> Sizes:
        """Where the sizes do not go together, the first get their way."""
        space = self.request.space
        return space.near(wanted, start=space.smallest)

    def _is_comfortable(self, point: Sizes) -> bool:
        inputs = self.solution.at(point).values()
        is_made = all(math.prod(shape) <= MAX_GENERATED_ELEMENTS for shape in inputs)
        return is_made and self._volumes.memory(point) <= _COMFORTABLE_BYTES

    def _affordable(self, point: Sizes) -> Sizes:
        fits = self._is_comfortable
        batches = self.solution.batches.intersection(point)
        # The lengths go first, down to where a batch of a few would do.
        few = self.request.space.near(point | {name: min(point[name], 3) for name in batches})
        if not fits(point) and not fits(few):
            return shrunk(few, point.keys() - batches, fits, self.request.space.near)
        return shrunk(point, batches, fits, self.request.space.near)

    def _fits(self, point: Sizes) -> bool:
        return self._volumes.largest(point) <= MAX_VOLUME

    def _generous(self, high: Sizes) -> Sizes:
        solution = self.solution
        goals = dict.fromkeys(solution.image_sides, _EXAMPLE_SIDE)
        texts = {
            v.name
            for v in solution.inputs
            if v.dtype and v.dtype.is_integer() and len(v.shape or ()) == 2
        }
        tokens = {
            name
            for (holder, _), name in solution.axes.items()
            if holder in texts or solution.caches
        }
        if lengths := {n: solution.names[n] for n in high if n in tokens - solution.batches}:
            goals |= {
                n: _EXAMPLE_CONTEXT if "encoder" in lengths[n] else _EXAMPLE_TOKENS for n in lengths
            }
        if self._freed:
            goals |= dict.fromkeys(solution.batches.intersection(high), _EXAMPLE_BATCH)
        goals = {name: size for name, size in goals.items() if name not in self._baked}
        goals = self._open(self.request.usual | self.request.high, goals)

        def settle(point: Mapping[str, int]) -> Sizes:
            steps = {name: solution.limits[name].floor(point[name]) for name in goals}
            return high | {name: max(steps[name], high[name]) for name in goals}

        def fits(point: Sizes) -> bool:
            return self._volumes.largest(point) <= _EXAMPLE_ELEMENTS

        return shrunk(settle(goals), goals, fits, settle)

    def _open(self, given: Given, sizes: Mapping[str, int]) -> Sizes:
        """Those of `sizes` whose dimensions `given` says nothing of."""
        shapes = self.solution.shapes
        closed = {name for holder, axis in given for name in axes_in(shapes[holder][axis])}
        return {name: size for name, size in sizes.items() if name not in closed}

    def _ladder(self) -> list[tuple[_Rung, _Rung]]:
        unit, many = self._unit, self._freed.size + 2 if self._freed else 2
        few = max((self.solution.limits[name].least for name in self._batches), default=1)
        many = max(many, 3) if few == 2 else many
        return [
            (_Rung(1, 2 * unit, unit), _Rung(many, 4 * unit, unit)),
            (_Rung(1, 2 * unit), _Rung(many, 4 * unit)),
            (_Rung(1, 2 * unit), _Rung(1, 4 * unit)),
            (_Rung(2, 2), _Rung(3, 3)),
            *((_Rung(1, size), _Rung(many, size)) for size in (224, 256, 384, 512, 3000, 1)),
            *((_Rung(1, size),) * 2 for size in (224, 256, 512, 3000, 1)),
        ]

    @property
    def _batches(self) -> list[str]:
        return [name for name in self.solution.free if name in self.solution.batches]

    def _wanted(self, rung: _Rung) -> Sizes:
        solution = self.solution
        others = [name for name in solution.free if name not in solution.batches]
        sizes = {name: rung.other + rung.step * (n % 3) for n, name in enumerate(others)}
        order = [*self._batches, *sorted(others, key=lambda name: name not in solution.caches)]
        return {name: sizes.get(name, rung.batch) for name in order} | self._baked

    @cached_property
    def _baked(self) -> Sizes:
        """The dimensions at which the model gives sense at one size only."""
        solution, folded = self.solution, folded_batch(self.solution)
        narrow = (name for name in solution.free if solution.limits[name].is_narrow)
        return {name: solution.space.base[name] for name in narrow} | (
            folded.sizes if folded else {}
        )

    @cached_property
    def _unit(self) -> int:
        """A length that the strides shrink to about 1, so that no feature map is degenerate."""
        solution, long = self.solution, _MAX_STRIDE**2
        number, doubled = (
            Evaluation({n: 1 if n in solution.batches else size for n in solution.free})
            for size in (long, 2 * long)
        )
        sizes = filter(axes_in, map(solution.formula, solution.run.downsampled))
        # After a Resize to a fixed size, a feature map no longer grows with the input.
        strides = [round(long / max(number(s), 1)) for s in sizes if doubled(s) != number(s)]
        has_images = not solution.caches and any(len(s) == 4 for s in solution.shapes.values())
        return min(max([16 if has_images or solution.image_sides else 4, *strides]), _MAX_STRIDE)


def _distinct(shapes: Iterable[Shapes]) -> list[Shapes]:
    """Each at its last place, since the engine is tuned for the last."""
    listed = list(shapes)
    return [s for position, s in enumerate(listed) if s not in listed[position + 1 :]]
