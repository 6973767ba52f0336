"""Reads what is added to attention scores, or selected into them, on their way to a Softmax."""

from collections.abc import Iterator
from dataclasses import dataclass

import onnx_ir as ir

from onnxfix.graph import HALVES, attribute, dims, is_constant, operator, producer, scalar
from onnxfix.graph.traits import PRODUCTS, VIEWS
from onnxfix.graph.walks import behind, search_back
from onnxfix.rewrite import Context

_KEEP_SCORES = (*VIEWS, "Add", "Cast", "Div", "Mul", "Sub", "Tanh", "Transpose", "Where")


@dataclass(frozen=True)
class Join:
    """An Add or a Where, and the position of its input that holds the scores."""

    node: ir.Node
    scores: int

    @property
    def mask(self) -> int:
        """The position of the addend, or of the condition."""
        return 1 - self.scores if self.node.op_type == "Add" else 0

    def operand(self, position: int) -> ir.Value:
        value = self.node.inputs[position]
        assert value is not None
        return value


def is_along_rows(softmax: ir.Node) -> bool:
    shape = dims(softmax.inputs[0])
    return attribute(softmax, "axis") in (-1, len(shape) - 1 if shape else -1)


def joins_before(softmax: ir.Node) -> tuple[list[Join], ir.Value | None]:
    """From the last to the first, and the scores that enter the first."""
    joins, value = [], softmax.inputs[0]
    while node := producer(value, "Add", "Cast", "Where"):
        scores = [i for i, v in enumerate(node.inputs) if v is not None and _holds_scores(v)]
        if not scores or (node.op_type == "Where" and scores not in ([1], [2])):
            break
        if node.op_type != "Cast":
            joins.append(Join(node, scores[0]))
        value = node.inputs[scores[0]]
    return joins, value


def _holds_scores(value: ir.Value) -> bool:
    return search_back(value, score_sources, is_product) is not None


def is_product(value: ir.Value) -> bool:
    return producer(value, *PRODUCTS) is not None and not is_constant(value)


def score_sources(value: ir.Value) -> Iterator[ir.Value | None]:
    if node := producer(value, *_KEEP_SCORES):
        operands = node.inputs[1:] if operator(node) == "Where" else node.inputs
        floats = (v for v in operands if v and v.dtype and v.dtype.is_floating_point())
        yield from (v for v in floats if scalar(v) is None)


def is_fused(softmax: ir.Node, context: Context) -> bool:
    """Whether this attention runs in 16 bits, as one kernel.

    In FP32, TensorRT-RTX computes a small mask inside the Softmax's kernel, and is slow if anything
    else reads that mask.
    """
    scores = behind(softmax.inputs[0], "Cast")
    return context.settings.precision is not None or (scores is not None and scores.dtype in HALVES)
