"""What the graph does with an input, which decides the values that suit it."""

import math
import re
from collections.abc import Iterator
from functools import cached_property

import onnx_ir as ir

from onnxfix.graph import attribute, dims, is_constant, named_input, runtime_inputs, scalar
from onnxfix.graph.dimensions import Symbolic, evaluate, sizes_of
from onnxfix.graph.traits import COMPARISONS, VIEWS, operator_set
from onnxfix.graph.walks import reach
from onnxfix.settings import Shapes

# What exporters put between an input and the node that uses it.
_PASSES_ON = VIEWS | {"Cast", "Expand", "Slice", "Transpose"}
_PACKING = _PASSES_ON | {"Concat", "Gather", "Split"}
_COUNTS = operator_set("ConstantOfShape Div Expand Loop Mod Pad Range Reshape Resize Tile TopK")
_LENGTH_NAME = re.compile(r".*(^|_)(lens?|lengths?)", re.IGNORECASE)


class Usage:
    """How the graph uses one input, when all inputs have `shapes`."""

    def __init__(self, model: ir.Model, value: ir.Value, shapes: Shapes) -> None:
        self._model, self._value, self._shapes = model, value, shapes
        self.name = value.name or ""
        self.shape = shapes[self.name]
        self.dtype = value.dtype or ir.DataType.FLOAT
        self._uses = list(_final_uses(value))

    @cached_property
    def is_mask(self) -> bool:
        if not dims(self._value):
            return False
        inverted = (
            node.op_type == "Sub" and position == 1 and scalar(node.inputs[0]) == 1
            for node, position in self._uses
        )
        return "mask" in self.name.lower() or (self.dtype.is_integer() and any(inverted))

    @property
    def may_be_mask(self) -> bool:
        """Whether it may mark padding, whatever it is called."""
        tested = self.dtype == ir.DataType.BOOL or any(
            node.inputs[position].dtype == ir.DataType.BOOL  # type: ignore[union-attr]
            or (node.op_type in COMPARISONS and scalar(node.inputs[1 - position]) == 0)
            for node, position in self._uses
            if self.dtype.is_integer()
        )
        return self.is_mask or (tested and bool(self.shape) and self.shape[-1] > 1)

    @property
    def is_count(self) -> bool:
        return any(node.op_type in _COUNTS for node, _ in self._uses)

    @property
    def holds_image_size(self) -> bool:
        """Whether its numbers, as they are, become the sides of a resized image."""
        parts = reach([self._value], _packed_into) if math.prod(self.shape) <= 4 else ()
        return any(n.op_type == "Resize" and at == 3 for part in parts for n, at in part.uses())

    @property
    def is_screened(self) -> bool:
        """Whether the model only looks for infinities and NaNs in it, so that it must have some."""
        readers = {node.op_type for node, _ in self._uses}
        return bool(readers) and readers <= {"IsInf", "IsNaN"}

    @property
    def has_unknown_rules(self) -> bool:
        """Whether an operator outside the standard reads it, and may not check its values."""
        return any(node.domain for node, _ in self._uses)

    @property
    def longest_sequence(self) -> int | None:
        """For an input that holds the lengths of sequences, the most that they can be."""
        lengths = [other[1] for other in self._shapes.values() if len(other) > 1]
        holds_lengths = _LENGTH_NAME.fullmatch(self.name) and len(self.shape) == 1
        return min(lengths) if holds_lengths and lengths else None

    @property
    def is_index(self) -> bool:
        return bool(self._lookups)

    @property
    def indexes_weights(self) -> bool:
        return any(is_constant(node.inputs[0]) for node in self._lookups)

    @cached_property
    def table_size(self) -> int | None:
        """That of the smallest table that it indexes; None if any is unknown."""
        known = {
            size.name: number
            for value in runtime_inputs(self._model)
            for size, number in zip(
                sizes_of(value) or (), self._shapes[value.name or ""], strict=False
            )
            if isinstance(size, Symbolic)
        }
        numbers = []
        for node in self._lookups:
            table = sizes_of(named_input(node, 0)) or [None]
            if node.op_type.endswith("ND"):
                first, depth = (
                    attribute(node, "batch_dims", 0),
                    (dims(node.inputs[1]) or [None])[-1],
                )
                indexed = table[first:][:depth] or [None]
            else:
                indexed = [table[attribute(node, "axis", 0) % len(table)]]
            numbers += [evaluate(size, known) for size in indexed]
        return None if None in numbers else min(numbers, default=None)  # type: ignore[type-var]

    @property
    def compared_with(self) -> list[float]:
        """The numbers that the model tests it against, such as a padding token."""
        others = (
            scalar(node.inputs[1 - position])
            for node, position in self._uses
            if node.op_type in COMPARISONS
        )
        return sorted({number for number in others if isinstance(number, int | float)})

    @cached_property
    def _lookups(self) -> list[ir.Node]:
        return [
            node
            for node, position in self._uses
            if position == 1 and node.op_type.startswith(("Gather", "Scatter"))
        ]


def usages(model: ir.Model, shapes: Shapes) -> list[Usage]:
    return [Usage(model, value, shapes) for value in runtime_inputs(model)]


def _packed_into(value: ir.Value) -> Iterator[ir.Value]:
    packers = (node for node in value.consumers() if node.op_type in _PACKING)
    return (result for node in packers for result in node.outputs)


def _final_uses(value: ir.Value) -> Iterator[tuple[ir.Node, int]]:
    pending = [value]
    while pending:  # only first operands are followed, so no node is reached twice
        for node, position in pending.pop().uses():
            if position == 0 and node.op_type in _PASSES_ON:
                pending.append(node.outputs[0])
            else:
                yield node, position
