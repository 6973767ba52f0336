"""The sizes that the user asked for, checked, and carried to the dimensions that they imply."""

import math
from collections.abc import Mapping
from functools import cached_property
from typing import NoReturn

from onnxfix.errors import InputError, did_you_mean
from onnxfix.graph import dims
from onnxfix.graph.dimensions import symbol
from onnxfix.graph.io.stamp import recorded_reshaping
from onnxfix.settings import Settings, Shapes
from onnxfix.sizing.description import listing
from onnxfix.sizing.formulas import Evaluation, Formula, axes_in
from onnxfix.sizing.solution import Axis, Solution, with_sizes
from onnxfix.sizing.space import Sizes, Space

Given = dict[Axis, int]
BATCH = "batch"
"""What --dynamic-batch calls the axis that it frees."""


def given_ranks(settings: Settings) -> dict[str, int]:
    shapes = {**settings.shape, **settings.min_shapes, **settings.max_shapes, **settings.opt_shapes}
    return {name: len(shape) for name, shape in shapes.items()}


def given_sizes(solution: Solution, settings: Settings) -> list[Given]:
    """The min, opt and max of each dynamic axis, as far as the options name them."""
    flags = ("shape", "min_shapes", "opt_shapes", "max_shapes")
    fixed, *bounds = (_by_axis(solution, flag, getattr(settings, flag)) for flag in flags)
    low, usual, high = (fixed | bound for bound in bounds)
    for axis, size in bounds[1].items():  # --opt-shapes widens --shape
        if axis in fixed:
            low[axis] = bounds[0].get(axis, min(size, fixed[axis]))
            high[axis] = bounds[2].get(axis, max(size, fixed[axis]))
    for name, sizes in settings.dim.items():
        for axis in _axes_called(solution, name, settings):
            for given, size in zip((low, usual, high), sizes, strict=True):
                if given.setdefault(axis, size) != size:
                    _refuse(
                        solution, f"--dim {name}: {axis[0]!r} is given {given[axis]} and {size}"
                    )
    for axis in solution.axes:
        ordered = [given[axis] for given in (low, usual, high) if axis in given]
        if ordered != sorted(ordered):
            _refuse(solution, f"the shapes of {axis[0]!r} must grow from min through opt to max")
    return [low, usual, high]


def is_pinned(solution: Solution, settings: Settings, sizes: Sizes) -> bool:
    """Whether the user asks for one size only of each of these dimensions."""
    low, _, high = given_sizes(solution, settings)
    pinned = {solution.axes[axis] for axis in low if low[axis] == high.get(axis)}
    return pinned.issuperset(sizes)


class Request:
    """`low`, `usual` and `high` hold the sizes of axes that were given. Raises `InputError`."""

    def __init__(self, solution: Solution, settings: Settings) -> None:
        self.solution = solution
        self.low, self.usual, self.high = given_sizes(solution, settings)
        self.is_given = any((self.low, self.usual, self.high))
        self.pinned = {axis: n for axis, n in self.low.items() if n == self.high.get(axis)}
        for given in (self.low, self.high):
            self._check_each(given)
        if self.usual:
            self._check_together(self.usual)
        if self.is_given and self.space.unmet:
            self._check_together(self.usual or self.high or self.low)

    @cached_property
    def space(self) -> Space:
        """The sizes that the model takes within the given bounds."""
        axes = dict.fromkeys((*self.low, *self.usual, *self.high))
        return self.solution.space.within(
            (self._formula(axis), self.low.get(axis), self.high.get(axis, self.usual.get(axis)))
            for axis in axes
        )

    def static_sizes(self) -> Given:
        """Of every axis that the pinned ones, or the operators, leave no choice for."""
        settled: set[str] = set()
        for _ in self.solution.free:
            rests = (axes_in(self._formula(axis)) - settled for axis in self.pinned)
            settled.update(name for rest in list(rests) if len(rest) == 1 for name in rest)
        shapes = self.completed(self.pinned, {})
        return {
            axis: shapes[axis[0]][axis[1]]
            for axis in self.solution.axes
            if axis in self.pinned or axes_in(self._formula(axis)) <= settled
        }

    def bounds_of(self, given: Given) -> Sizes:
        """The free dimensions that `given` speaks of. Of a sum, each may take all the room."""
        least = {name: limits.least for name, limits in self.solution.limits.items()}
        least |= self._plain(self.low)
        found: Sizes = {}
        for axis, size in given.items():
            formula = self._formula(axis)
            for name in axes_in(formula).difference(self._plain(given), found):
                if given is self.high:
                    floors = ((symbol(other), n, None) for other, n in least.items())
                    room = self.solution.space.within([*floors, (formula, None, size)])
                    found[name] = room.near({name: size * 64}, room.smallest)[name]
                else:
                    found[name] = self.point(given, least)[name]
        return found | self._plain(given)

    def point(self, given: Given, otherwise: Mapping[str, int]) -> Sizes:
        """The point that has the `given` sizes if the model allows it, and is near `otherwise`."""
        exact = self.solution.space.within((self._formula(a), n, n) for a, n in given.items())
        if exact.unmet:
            return self.solution.space.base | dict(otherwise) | self._plain(given)
        return self._near_on(exact, given, otherwise)

    def completed(self, given: Given, otherwise: Mapping[str, int]) -> Shapes:
        """The shapes of all inputs, with the `given` sizes whether the model takes them or not."""
        return with_sizes(self.solution.at(self.point(given, otherwise)), given)

    def objection(self, given: Given) -> str | None:
        """Why the model does not take these sizes together."""
        solution = self.solution
        shapes = self.completed(given, {})
        point = solution.point_of(shapes)
        if solution.at(point) == shapes and solution.space.broken(point) is None:
            return None
        number, firsts = Evaluation(point), dict[str, Axis]()
        for axis, name in solution.axes.items():
            size, called = shapes[axis[0]][axis[1]], solution.names[name]
            first = firsts.setdefault(name, axis)
            if size != (other := shapes[first[0]][first[1]]):
                return f"{called!r} is {other} in {first[0]!r} and {size} in {axis[0]!r}"
            if name in solution.stated and size != (needed := number(self._formula(axis))):
                return f"axis {axis[1]} of {axis[0]!r} is {size}, and {called!r} comes to {needed}"
        return solution.broken_at(shapes)

    def _near_on(self, exact: Space, given: Given, otherwise: Mapping[str, int]) -> Sizes:
        """No dimension of a given sum can move alone, so they are settled one after another."""
        sums = {n for a in given if len(names := axes_in(self._formula(a))) > 1 for n in names}
        for name in sorted(sums.intersection(otherwise), key=self.solution.caches.__contains__):
            if not (
                pinned := exact.within([(symbol(name), otherwise[name], otherwise[name])])
            ).unmet:
                exact = pinned
        return exact.near(otherwise)

    def _formula(self, axis: Axis) -> Formula:
        return self.solution.shapes[axis[0]][axis[1]]

    def _plain(self, given: Given) -> Sizes:
        names = ((getattr(self._formula(axis), "name", None), n) for axis, n in given.items())
        return {name: size for name, size in reversed(list(names)) if name in self.solution.free}

    def _check_each(self, given: Given) -> None:
        """The bounds of different dimensions need not work together, unless they are baked."""
        solution = self.solution
        baked = {axis: size for axis, size in given.items() if self._is_baked(axis)}
        for axis in {(self._formula(axis), size): axis for axis, size in given.items()}.values():
            alike = (other for other, own in solution.axes.items() if own == solution.axes[axis])
            self._check_together(baked if axis in baked else dict.fromkeys(alike, given[axis]))
        for axis in baked:
            # Another aspect ratio may have as many pixels, and run, but not as it was meant to.
            if self.high.get(axis, 0) >= 2 * self.low.get(axis, math.inf):
                called = solution.names[solution.axes[axis]]
                _refuse(solution, f"the model does not take a range of sizes for {called!r}")

    def _is_baked(self, axis: Axis) -> bool:
        names = axes_in(self._formula(axis))
        return len(names) == 1 and all(self.solution.limits[name].is_narrow for name in names)

    def _check_together(self, given: Given) -> None:
        if (objection := self.objection(given)) is not None:
            names = self.solution.names
            sizes = dict.fromkeys(f"{names[self.solution.axes[a]]}={n}" for a, n in given.items())
            _refuse(self.solution, f"the model cannot run at {', '.join(sizes)}: {objection}")


def _refuse(solution: Solution, problem: str) -> NoReturn:
    raise InputError(
        f"{problem.removesuffix('.')}{'' if problem.endswith('?') else '.'} {listing(solution)}"
    )


def _by_axis(solution: Solution, option: str, shapes: Shapes) -> Given:
    flag, record = f"--{option.replace('_', '-')}", recorded_reshaping(solution.model)
    inputs = {value.name or "": value for value in solution.inputs}
    given: Given = {}
    for written, shape in shapes.items():
        name = written if written in inputs else record.new_name(written)
        if name not in inputs:
            if written in record.bound:
                continue
            raise InputError(
                f"{flag}: the model has no input {name!r}; it has "
                f"{', '.join(map(repr, inputs))}.{did_you_mean(name, inputs)}"
            )
        wanted = dims(inputs[name])
        wanted = (None,) * len(solution.shapes[name]) if wanted is None else wanted
        pairs = list(zip(wanted, shape, strict=False))
        if len(wanted) != len(shape) or any(size not in (None, got) for size, got in pairs):
            takes = inputs[name].shape or f"{len(wanted)} axes"
            _refuse(
                solution, f"{flag}: {name!r} has shape {list(shape)}, and the model takes {takes}"
            )
        given |= {(name, at): got for at, (size, got) in enumerate(pairs) if size is None}
    return given


def _axes_called(solution: Solution, name: str, settings: Settings) -> list[Axis]:
    """By the name in the model, or as INPUT:AXIS."""
    axes = [
        axis
        for axis, own in solution.axes.items()
        if name in (solution.names[own], f"{axis[0]}:{axis[1]}")
    ]
    if not axes and name == BATCH and settings.dynamic_batch:
        axes = [axis for axis, own in solution.axes.items() if own in solution.batch_axes]
    was_frozen = recorded_reshaping(solution.model).frozen.get(name)
    is_settled = (was_frozen,) * 3 == settings.dim[name] or (
        name == BATCH and settings.dynamic_batch
    )
    if not axes and not is_settled:
        hint = did_you_mean(name, solution.names.values())
        _refuse(solution, f"--dim: the model has no dimension {name!r}.{hint}")
    return axes
