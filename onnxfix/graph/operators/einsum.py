"""Einsum equations, with nothing left implicit."""

from collections import Counter
from dataclasses import dataclass

import onnx_ir as ir

from onnxfix.errors import Declined
from onnxfix.graph.schemas import attribute
from onnxfix.graph.values import dims

Labels = list[str]
"""One for each axis. Those that an ellipsis stands for are numbers, counted from its end."""


@dataclass(frozen=True)
class Equation:
    inputs: list[Labels]
    output: Labels
    shapes: list[tuple[int | None, ...]]

    def broadcast_labels(self) -> set[str]:
        """The labels that have size 1 in one operand, and may be larger in another."""
        sizes = [
            pair
            for labels, shape in zip(self.inputs, self.shapes, strict=True)
            for pair in zip(labels, shape, strict=True)
        ]
        ones = {label for label, size in sizes if size == 1}
        return ones & {label for label, size in sizes if size != 1}


def read_equation(node: ir.Node) -> Equation:
    shapes = [shape for value in node.inputs if (shape := dims(value)) is not None]
    return parse_equation(attribute(node, "equation", ""), shapes)


def parse_equation(text: str, shapes: list[tuple[int | None, ...]]) -> Equation:
    left, arrow, right = text.replace(" ", "").partition("->")
    terms = left.split(",")
    if len(shapes) != len(terms):
        raise Declined("the rank of an operand is unknown")
    spans = [len(shape) - len(t.replace("...", "")) for t, shape in zip(terms, shapes, strict=True)]
    inputs = [_labels(term, span) for term, span in zip(terms, spans, strict=True)]
    if [*map(len, inputs)] != [*map(len, shapes)]:
        raise Declined("the equation does not fit the ranks of its operands")
    if not arrow:
        counts = Counter(filter(str.isalpha, left))
        right = "..." + "".join(sorted(label for label, count in counts.items() if count == 1))
    return Equation(inputs, _labels(right, max(spans)), shapes)


def _labels(term: str, span: int) -> Labels:
    before, ellipsis, after = term.partition("...")
    return [*before, *(map(str, range(span, 0, -1)) if ellipsis else ()), *after]
