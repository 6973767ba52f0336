"""Where the batch is in each tensor, and the edits that will free it."""

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from onnxfix.graph import Builder, Expr, constant
from onnxfix.rewrite.rule import DeclinedAt
from onnxfix.sizing.dry_run import DryRun
from onnxfix.sizing.formulas import Formula, call

from ..._lib import as_scalar, swap_axes

Edit = Callable[[Expr], Expr]


class Place(NamedTuple):
    """An axis holds `outer` runs of the whole batch. Each item may take several places in a run."""

    axis: int
    outer: int = 1


def works_along_batch(node: ir.Node) -> DeclinedAt:
    return DeclinedAt(node, "the operator works along the batch, so the items would mix")


class Tracker:
    """All that does not hold the batch keeps the shape and values that it has for `size` items."""

    def __init__(self, model: ir.Model, run: DryRun, size: int) -> None:
        self.model, self.run, self.size = model, run, size
        self.places: dict[ir.Value | None, Place] = {}
        self.count: ir.Value | None = None
        """The batch's size at run time, as a vector of one. Edits may read it."""
        self._edits: list[tuple[ir.Node, int | None, Edit]] = []

    def formulas(self, value: ir.Value | None) -> list[Formula]:
        shape = self.run.shape(value)
        if shape is None or None in shape:
            node = None if value is None else value.producer()
            raise DeclinedAt(
                node, "a size here depends on the data, so the items would not line up"
            )
        return list(shape)

    def sizes(self, value: ir.Value | None) -> list[int]:
        """At one size that is typical of the model."""
        return [self.run.typical(size) for size in self.formulas(value)]

    def item_size(self, value: ir.Value | None) -> Formula:
        """What one item takes of the axis that holds the batch."""
        return call("//", self.formulas(value)[self.places[value].axis], self.size)

    def change_input(self, node: ir.Node, position: int, edit: Edit) -> None:
        self._edits.append((node, position, edit))

    def change_result(self, node: ir.Node, edit: Edit) -> None:
        """`edit` gets the node's first input."""
        self._edits.append((node, None, edit))

    def edit(self) -> None:
        for node, position, edit in self._edits:
            if node.graph is None:
                continue
            op = Builder(self.model, node)
            result = edit(op.input(position or 0))
            if position is None:
                op.replace({node.outputs[0]: result})
            else:
                op.insert_before(node)
                node.replace_input_with(position, result.value)

    def conform(
        self, node: ir.Node, position: int, place: Place, length: Formula, broadcasts: bool
    ) -> None:
        """Give an operand the batch at `place`, on an axis that is `length` long as exported.

        A negative axis is one that the operand lacks, and is broadcast along.
        """
        value = node.inputs[position]
        own, sizes, full = self.places.get(value), self.sizes(value), self.run.typical(length)
        held = sizes[place.axis] if place.axis >= 0 else 1
        if own is None and held == 1 and broadcasts:
            return
        if own is not None and own.axis != place.axis:
            if self.size > 1 or sizes[own.axis] != 1 or held != 1:
                raise DeclinedAt(
                    node, "its operands hold the batch on different axes, so items mix"
                )
            self.change_input(node, position, partial(_moved, source=own.axis, target=place.axis))
            own, place = Place(max(place.axis, 0)), Place(max(place.axis, 0), place.outer)
        if own == place and held == full:
            return
        if own is None and held == full and (self.size == 1 or self._is_alike(value, place)):
            self._spread(node, position, place, length)
        elif own is not None and held == self.size and (self.size == 1 or broadcasts):
            if self.size > 1:
                raise DeclinedAt(
                    node, "its operands hold the batch in different ways, so items mix"
                )
            self._gather(node, position, place, length, by_item=True)
        else:
            raise DeclinedAt(node, "an operand differs from one item to the next, or holds too few")

    def _is_alike(self, value: ir.Value | None, place: Place) -> bool:
        """Whether a constant that was made for the whole batch is the same for each item."""
        if (array := constant(value)) is None:
            return False
        items = array.reshape(math.prod(array.shape[: place.axis]) * place.outer, self.size, -1)
        return bool((items == items[:, :1]).all())

    def _spread(self, node: ir.Node, position: int, place: Place, length: Formula) -> None:
        if length != self.size:
            self._gather(node, position, place, length, by_item=False)
            return
        rank = len(self.sizes(node.inputs[position]))

        def expand(x: Expr) -> Expr:
            one = x.slice(place.axis, 0, 1) if self.size > 1 else x
            count = [x.op(self.count) if axis == place.axis else 1 for axis in range(rank)]
            return x.op.Expand(one, x.op.vector(*count))

        self.change_input(node, position, expand)

    def _gather(
        self, node: ir.Node, position: int, place: Place, length: Formula, by_item: bool
    ) -> None:
        """Fill an axis with each place's item, or with what every item has at that place."""
        if not isinstance(length, int):
            raise DeclinedAt(node, "the batch shares an axis with another dynamic size here")
        inner = length // self.size // place.outer

        def gather(x: Expr) -> Expr:
            op, count = x.op, as_scalar(x.op, x.op(self.count))
            places = op.Range(0, count * (place.outer * inner), 1)
            runs = places / inner
            if by_item:
                return op.Gather(x, op.Mod(runs, count), axis=place.axis)
            within = runs / count * (inner * self.size) + op.Mod(places, inner)
            return op.Gather(x, within, axis=place.axis)

        self.change_input(node, position, gather)


def _moved(x: Expr, source: int, target: int) -> Expr:
    added = max(-target, 0)
    return swap_axes(x.unsqueeze(*range(added)), source + added, target + added)


def with_entry(vector: Expr, position: int, entry: int | Expr, length: int) -> Expr:
    """A vector of sizes with one of them replaced."""
    op = vector.op
    if (array := constant(vector.value)) is not None and isinstance(entry, int):
        return op.constant(
            np.where(np.arange(length) == position, entry, array).astype(array.dtype)
        )
    before = [vector.slice(0, 0, position)] if position else []
    after = [vector.slice(0, position + 1, length)] if position + 1 < length else []
    return op.vector(*before, entry, *after).cast(vector.dtype)
