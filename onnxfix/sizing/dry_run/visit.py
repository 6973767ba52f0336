"""What a dry run knows, and how the rule for one node reads it and adds to it."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import onnx_ir as ir

from onnxfix.graph import Array, attribute, constant, dims, is_constant, is_used, named_input
from onnxfix.graph.dimensions import Symbolic
from onnxfix.sizing.demands import Demand, Relation
from onnxfix.sizing.formulas import Evaluation, Formula, Point, axes_in, depth

MAX_ITEMS = 64
Shape = Sequence[Formula]


class Unknown(Exception):
    """A rule lacks something that it needs."""


class Tensor(NamedTuple):
    shape: Shape | None
    items: Array | None = None
    """A formula for each element of a small tensor."""
    last: Formula = None
    """The last element of a tensor of indices, which is the largest if they count up."""


class DryRun:
    def __init__(self, typical: Point) -> None:
        self.typical = Evaluation(typical)
        self.tensors: dict[ir.Value, Tensor] = {}
        self.demands: dict[Demand, None] = {}
        self.downsampled: set[Formula] = set()
        """The sizes that strides leave."""
        self.extended: dict[ir.Value, tuple[int, ir.Value]] = {}
        """For a tensor that is appended to, the axis and the result."""

    def __getitem__(self, value: ir.Value) -> Tensor:
        if value not in self.tensors:
            self.tensors[value] = _given(value)
        return self.tensors[value]

    def shape(self, value: ir.Value | None) -> Shape | None:
        return self.tensors[value].shape if value in self.tensors else dims(value)

    @functools.cached_property
    def is_complete(self) -> bool:
        """Whether every size follows from those of the inputs."""
        shapes = {tensor.shape for value, tensor in self.tensors.items() if is_used(value)}
        return all(shape is not None and None not in shape for shape in shapes)

    def broken(self) -> Demand | None:
        """The first demand that the typical size fails to meet."""
        firm = (demand for demand in self.demands if not demand.is_soft)
        return next((demand for demand in firm if not demand.holds(self.typical)), None)


def _given(value: ir.Value) -> Tensor:
    shape: Any = dims(value)
    is_small = shape is not None and None not in shape and math.prod(shape) <= MAX_ITEMS
    array = constant(value) if is_small and is_constant(value) else None
    if array is None or array.dtype.kind not in "biuf":
        return Tensor(shape)
    return Tensor(shape, (array.astype(int) if array.dtype.kind == "b" else array).astype(object))


@dataclass
class Visit:
    """One node in a dry run. Readers raise `Unknown`."""

    run: DryRun
    node: ir.Node
    when: Formula
    is_soft: bool

    def has(self, name: str | int) -> bool:
        value = named_input(self.node, name)
        return value is not None and dims(value) != (0,)

    def tensor(self, name: str | int) -> Tensor:
        if (value := named_input(self.node, name)) is None:
            raise Unknown
        return self.run[value]

    def shape(self, name: str | int = 0) -> list[Formula]:
        if (shape := self.tensor(name).shape) is None:
            raise Unknown
        return list(shape)

    def shapes(self) -> list[list[Formula]]:
        return [self.shape(position) for position in range(len(self.node.inputs))]

    def setting(self, name: str, default: Any = None) -> Any:
        return attribute(self.node, name, default)

    def items(self, name: str, default: Any = None) -> list[Formula]:
        """A list that is an input or, at an old opset, an attribute. Entries may be None."""
        if named_input(self.node, name) is None:
            if (found := self.setting(name, default)) is None:
                raise Unknown
            return [found] if isinstance(found, int) else list(found)
        if (items := self.tensor(name).items) is not None:
            return list(items.flat)
        if not isinstance(count := math.prod(self.shape(name)), int) or count > MAX_ITEMS:
            raise Unknown
        return [None] * count

    def appends(self, operand: int, axis: int, result: int) -> None:
        value, outputs = self.node.inputs[operand], self.node.outputs
        if value is not None and result < len(outputs):
            self.run.extended[value] = axis, outputs[result]

    def demand(self, relation: Relation, left: Formula, right: Formula, soft: bool = False) -> None:
        if left is None or right is None or self.when is None or left == right:
            return
        found = Demand(relation, left, right, self.node, self.when, self.is_soft or soft)
        if axes_in(left) or axes_in(right) or not found.holds(self.run.typical):
            self.run.demands.setdefault(found)

    def equal(self, *sizes: Formula) -> Formula:
        """Demands that they are equal, and returns the simplest."""
        first = min(sizes, key=_complexity)
        for size in sizes:
            self.demand("equal", size, first)
        return first

    def broadcast(self, *shapes: Shape) -> list[Formula]:
        rank = max(map(len, shapes))
        padded = [[*[1] * (rank - len(shape)), *shape] for shape in shapes]
        return [functools.reduce(self._stretched, sizes) for sizes in zip(*padded, strict=True)]

    def _stretched(self, a: Formula, b: Formula) -> Formula:
        """A size that is not typically 1 is taken not to be meant for broadcasting."""
        if a == 1 or b in (1, a):
            return b if a == 1 else a
        if a is None or b is None:
            return next((size for size in (a, b) if isinstance(size, int)), None)
        if 1 not in (self.run.typical(a), self.run.typical(b)):
            return self.equal(a, b)
        self.demand("equal or 1", a, b)
        return b if self.run.typical(a) == 1 else a


Rule = Callable[[Visit], list[Shape]]
"""Gives the shapes of a node's first outputs. Those of the rest are inferred."""


def _complexity(size: Formula) -> tuple[bool, int, int]:
    return size is None, depth(size), len(size.terms) if isinstance(size, Symbolic) else 0
