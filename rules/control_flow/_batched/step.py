"""One node of a Loop's body, with its operands in all iterations."""

from collections.abc import Mapping
from dataclasses import dataclass

import onnx_ir as ir

from onnxfix.graph import Builder, Expr, attribute, dims, named_input, producer
from onnxfix.rewrite import Declined

from ..._lib import Size
from .values import Ragged, Stacked, Value, as_ragged, expanded, varies


@dataclass(frozen=True)
class Step:
    node: ir.Node
    op: Builder
    trips: Size
    known: Mapping[ir.Value, Value]

    def value(self, value: ir.Value | None) -> Value:
        return self.known.get(self.op(value).value, self.op(value))

    def operand(self, name: str | int) -> Value:
        return self.value(named_input(self.node, name))

    def operands(self) -> list[Value]:
        return [self.value(value) for value in self.node.inputs if value is not None]

    def ragged(self) -> Ragged:
        """The first operand."""
        return as_ragged(self.operand(0))

    def rows(self, value: Value | None = None) -> Expr:
        """`value`, or else the first operand, with a row for each iteration."""
        value = self.operand(0) if value is None else value
        if isinstance(value, Stacked):
            return value.rows
        ragged = as_ragged(value)
        if any(map(varies, ragged.sizes)):
            raise Declined("the shape of its input varies")
        return expanded(ragged.read([None] * ragged.rank), [self.trips, *ragged.sizes])

    def axis(self, rank: int) -> int:
        return attribute(self.node, "axis") % rank

    def result_shape(self) -> tuple[int | None, ...]:
        if (shape := dims(self.node.outputs[0])) is None:
            raise Declined("the rank of its result is unknown")
        return shape

    def entry(self, name: str | int, position: int) -> Expr:
        """One element of a vector: [1] if it is the same in all iterations, else [trips, 1]."""
        vector = self.op(named_input(self.node, name)).value
        while (join := producer(vector, "Concat")) is not None:
            for part in map(self.op, join.inputs):
                if position < part.static_dim(0):
                    break
                position -= part.static_dim(0)
            vector = part.value
        found = self.value(vector)
        if isinstance(found, Expr):
            return self.op.Gather(found, [position])
        if isinstance(found, Stacked):
            return self.op.Gather(found.rows, [position], axis=1)
        return expanded(
            as_ragged(found).read([self.op.vector(position).unsqueeze(0)]), [self.trips, 1]
        )

    def size(self, name: str | int, axis: int) -> Size:
        """The size of the result on an axis, which the vector `name` gives."""
        known = self.result_shape()[axis]
        return self.entry(name, axis) if known is None else known
