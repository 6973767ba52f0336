"""Structural patterns over the nodes that produce a value.

    silu = Op("Mul", "x", Op("Sigmoid", "x"))
    if found := match(silu, node.outputs[0]):
        found["x"]

A string captures a value, and must be the same value wherever it recurs. A number matches a
constant of one element. `a | b` matches either. Commutative operators match in both orders.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Any

import onnx_ir as ir

from onnxfix.graph.analysis.constants import is_constant, scalar
from onnxfix.graph.schemas import attribute
from onnxfix.graph.traits import COMMUTATIVE
from onnxfix.graph.values import producer

Captures = dict[str, ir.Value]


class Pattern:
    def matches(self, value: ir.Value, found: Captures) -> Iterator[Captures]:
        raise NotImplementedError

    def __or__(self, other: Operand) -> Pattern:
        return _Either(self, other)


Operand = Pattern | str | float | None


class Op(Pattern):
    """An output of `operator` with these inputs and attributes. `None` is an omitted input.

    Inputs past the last pattern are not looked at. `name` captures the output.
    """

    def __init__(
        self, operator: str, *inputs: Operand, name: str | None = None, **attributes: Any
    ) -> None:
        self.operator, self.inputs, self.name, self.attributes = operator, inputs, name, attributes

    def matches(self, value: ir.Value, found: Captures) -> Iterator[Captures]:
        node = producer(value, self.operator)
        if node is None or any(attribute(node, k) != v for k, v in self.attributes.items()):
            return
        if self.operator in COMMUTATIVE and len(node.inputs) != 2:
            return
        inputs = [*node.inputs, *[None] * len(self.inputs)]
        orders = [inputs, inputs[1::-1]] if self.operator in COMMUTATIVE else [inputs]
        for named in _matches(self.name, value, found) if self.name else [found]:
            for order in orders:
                yield from _all_match(self.inputs, order, named)


class Const(Pattern):
    """Any value that is known before run time, captured as `name`."""

    def __init__(self, name: str) -> None:
        self.name = name

    def matches(self, value: ir.Value, found: Captures) -> Iterator[Captures]:
        if is_constant(value):
            yield from _matches(self.name, value, found)


class _Either(Pattern):
    def __init__(self, *options: Operand) -> None:
        self.options = options

    def matches(self, value: ir.Value, found: Captures) -> Iterator[Captures]:
        for option in self.options:
            yield from _matches(option, value, found)


def match(pattern: Pattern, value: ir.Value | None) -> Captures | None:
    """The captures of the first way in which `value` fits `pattern`, else None."""
    return next(_matches(pattern, value, {}), None)


def _matches(operand: Operand, value: ir.Value | None, found: Captures) -> Iterator[Captures]:
    if operand is None or value is None:
        if operand is None and value is None:
            yield found
    elif isinstance(operand, Pattern):
        yield from operand.matches(value, found)
    elif isinstance(operand, str):
        if found.get(operand, value) is value:
            yield found | {operand: value}
    elif (number := scalar(value)) is not None and math.isclose(number, operand, rel_tol=1e-7):
        yield found


def _all_match(
    operands: Sequence[Operand], values: Sequence[ir.Value | None], found: Captures
) -> Iterator[Captures]:
    if not operands:
        yield found
        return
    for partial in _matches(operands[0], values[0], found):
        yield from _all_match(operands[1:], values[1:], partial)
