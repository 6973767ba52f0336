"""Each dynamic axis of a model's inputs, as a formula in the dimensions that are free."""

import re
from collections.abc import Mapping
from functools import cached_property

import onnx_ir as ir

from onnxfix.graph import dims, runtime_inputs
from onnxfix.graph.declarations import dimension_name
from onnxfix.graph.dimensions import symbol
from onnxfix.settings import Shapes
from onnxfix.sizing.demands import Demand
from onnxfix.sizing.dry_run import DryRun, Shape, dry_run
from onnxfix.sizing.formulas import Evaluation, Formula, Point, axes_in, spell, substitute
from onnxfix.sizing.space import Limits, Sizes, Space
from onnxfix.sizing.ties import Ties, declared_formula

Axis = tuple[str, int]
"""An input's name, and a position in its shape."""

_BATCH_NAME = re.compile(r"batch.*|n|b|bs", re.IGNORECASE)
_CACHE_NAME = re.compile(r"past|cache", re.IGNORECASE)
_TYPICAL_BATCH, _TYPICAL_SIZE = 2, 256
_GUESSED_RANK = 2
_KEY = "solutions"


def solve(model: ir.Model, ranks: Mapping[str, int] | None = None) -> "Solution":
    """Axes that share a name are one dimension, unless the graph rules that out.

    `ranks` are for inputs that declare none. Call `forget_solutions` after changing the model.
    """
    unranked = {value.name for value in runtime_inputs(model) if value.shape is None}
    ranks = {name: rank for name, rank in (ranks or {}).items() if name in unranked}
    known, key = model.meta.setdefault(_KEY, {}), tuple(sorted(ranks.items()))
    if key not in known:
        known[key] = by_name = Solution(model, ranks)
        if by_name.conflicts and len(by_name.names) < len(by_name.axes):
            apart = Solution(model, ranks, trusts_names=False)
            known[key] = min(by_name, apart, key=lambda solution: solution.conflicts)
    return known[key]


def with_sizes(shapes: Shapes, sizes: Mapping[Axis, int]) -> dict[str, tuple[int, ...]]:
    return {
        name: tuple(sizes.get((name, axis), size) for axis, size in enumerate(shape))
        for name, shape in shapes.items()
    }


def forget_solutions(model: ir.Model) -> None:
    model.meta.pop(_KEY, None)


class Solution:
    def __init__(
        self, model: ir.Model, ranks: Mapping[str, int], trusts_names: bool = True
    ) -> None:
        self.model, self.trusts_names = model, trusts_names
        self.axes: dict[Axis, str] = {}
        """The dimension of each dynamic axis."""
        self.names: dict[str, str] = {}
        """What people call each dimension."""
        self.batches: set[str] = set()
        self.batch_axes: set[str] = set()
        """The batches that are the first axis of an input, whether they are free or not."""
        declared = {value.name or "": self._declare(value, ranks) for value in self.inputs}
        self.ties = Ties(list(self.names))
        self.run = self._dry_run(declared)
        self.ties.learn(list(self.run.demands))
        if self.ties.found and not self.run.is_complete:  # simpler formulas may reach further
            self.run = self._dry_run(self._tied(declared))
            self.ties.learn(list(self.run.demands))
        self.stated = self._tie_by_names()
        """The dimensions whose names are formulas, and true ones."""
        self.shapes = self._tied(declared)
        self.free = [name for name in self.names if name not in self.ties.found]
        self.batches = {
            axis for name in self.batches for axis in axes_in(self.formula(symbol(name)))
        }
        demands = (demand.with_axes(self.ties.formulas) for demand in self.run.demands)
        open_ones = dict.fromkeys(d for d in demands if d.left != d.right)
        start = {name: 1 if name in self.batches else _TYPICAL_SIZE for name in self.free}
        floors = [Demand("at least", symbol(n), int(n not in self.caches)) for n in self.free]
        firm_first = sorted(open_ones, key=lambda demand: demand.is_soft)
        self.space = Space([*floors, *firm_first], start, self.batches)

    @property
    def inputs(self) -> list[ir.Value]:
        return runtime_inputs(self.model)

    @property
    def conflicts(self) -> int:
        """How many demands cannot be met, or only with a cache that stays empty."""
        space = self.space
        empty = (space.near({name: 1}, space.smallest)[name] == 0 for name in self.caches)
        return len(space.unmet) + sum(empty)

    def formula(self, formula: Formula) -> Formula:
        """One from the dry run, in the free dimensions."""
        return substitute(formula, self.ties.formulas)

    def spelled(self, formula: Formula) -> str:
        return spell(formula, self.names)

    def at(self, point: Point) -> dict[str, tuple[int, ...]]:
        number = Evaluation(point)
        return {name: tuple(map(number, shape)) for name, shape in self.shapes.items()}

    def point_of(self, shapes: Shapes) -> Sizes:
        """The free dimensions, as the first axis that has each gives it."""
        return {
            name: shapes[holder][position]
            for (holder, position), name in reversed(self.axes.items())
            if name in self.free and position < len(shapes.get(holder, ()))
        }

    def is_derived(self, axis: Axis) -> bool:
        """Whether it is fixed or computed, rather than the same as a free dimension."""
        return getattr(self.shapes[axis[0]][axis[1]], "name", None) not in self.free

    def with_ties(self, shapes: Shapes) -> dict[str, tuple[int, ...]]:
        """With the derived axes as the others imply."""
        implied = self.at(self.point_of(shapes))
        derived = {axis: implied[axis[0]][axis[1]] for axis in self.axes if self.is_derived(axis)}
        return with_sizes(shapes, derived)

    def broken_at(self, shapes: Shapes) -> str | None:
        """Why the model cannot run on inputs of these shapes, if the graph shows that."""
        ranked = {value.name for value in self.inputs if value.shape is not None}
        run = dry_run(self.model, {name: shapes[name] for name in shapes if name in ranked})
        return None if (demand := run.broken()) is None else demand.complaint(run.typical)

    @cached_property
    def caches(self) -> set[str]:
        """The lengths of inputs that the model appends to, which start out empty."""
        found = set()
        for value in self.inputs:
            axis, result = self.run.extended.get(value, (None, value))
            name = self.axes.get((value.name or "", axis))  # type: ignore[arg-type]
            if name in self.free and name not in self.batches:
                is_named = _CACHE_NAME.search(f"{value.name} {self.names[name]}")
                is_like_keys = axis == 2 and len(self.shapes[value.name or ""]) == 4
                is_returned = result.is_graph_output() and not self._is_image(value.name or "")
                if is_named or (is_like_keys and is_returned):
                    found.add(name)
        # A merged decoder that is bound to its first step still takes a cache, and ignores it.
        read = {value.name for value in self.inputs if value.uses()}
        unread = set(self.free) - {
            name for (holder, _), name in self.axes.items() if holder in read
        }
        return found | {name for name in unread if _CACHE_NAME.search(self.names[name])}

    @cached_property
    def image_sides(self) -> set[str]:
        sides = (name for (holder, _), name in self.axes.items() if self._is_image(holder))
        return {name for name in sides if name in self.free} - self.batches - self.caches

    @cached_property
    def limits(self) -> dict[str, Limits]:
        """Of each free dimension, with the others as small as they can be."""
        return {name: self.space.limits(name, self.space.smallest) for name in self.free}

    def _is_image(self, holder: str) -> bool:
        shape = self.shapes[holder]
        # torchvision's detectors take one image with no batch axis.
        is_lone = len(shape) == 3 and shape[0] == 3 and holder in self._floats
        return (len(shape) == 4 or is_lone) and sum(bool(axes_in(s)) for s in shape[1:]) == 2

    @cached_property
    def _floats(self) -> set[str | None]:
        return {v.name for v in self.inputs if v.dtype and v.dtype.is_floating_point()}

    def _declare(self, value: ir.Value, ranks: Mapping[str, int]) -> Shape:
        holder, static = value.name or "", dims(value)
        shape: list[Formula] = (
            [*static] if static is not None else [None] * ranks.get(holder, _GUESSED_RANK)
        )
        called = [dimension_name(dim) or "" for dim in value.shape or ()]
        leads = len(shape) > 1 and not any(text.lower().startswith("batch") for text in called[1:])
        for position in (position for position, size in enumerate(shape) if size is None):
            given = None if value.shape is None else dimension_name(value.shape[position])
            holders = (name for name, text in self.names.items() if text == given)
            name = next(holders, None) if self.trusts_names else None
            if name is None:
                name = f"{{{holder}:{position}}}"
                self.names[name] = given or f"{holder}:{position}"
                if _BATCH_NAME.fullmatch(given or "") or (position == 0 and leads):
                    self.batches.add(name)
            if position == 0 and leads and name in self.batches:
                self.batch_axes.add(name)
            self.axes[holder, position], shape[position] = name, symbol(name)
        return shape

    def _tied(self, shapes: Mapping[str, Shape]) -> dict[str, Shape]:
        return {holder: tuple(map(self.formula, shape)) for holder, shape in shapes.items()}

    def _dry_run(self, shapes: Mapping[str, Shape]) -> DryRun:
        typical = {n: _TYPICAL_BATCH if n in self.batches else _TYPICAL_SIZE for n in self.names}
        if not typical:
            return DryRun({})  # inference has found every size already
        ranked = (value.name or "" for value in self.inputs if value.shape is not None)
        return dry_run(self.model, {name: shapes[name] for name in ranked}, typical)

    def _tie_by_names(self) -> set[str]:
        """The graph goes first, since exporters write `past + 1` for `past + seq`."""
        stated = set()
        for name, text in self.names.items():
            known = {called: self.formula(symbol(n)) for n, called in self.names.items()}
            if (formula := declared_formula(text, known)) is None:
                continue
            if name not in self.ties.found and name not in axes_in(formula):
                self.ties.tie(name, formula)
            if self.formula(symbol(name)) == formula:
                stated.add(name)
        return stated
