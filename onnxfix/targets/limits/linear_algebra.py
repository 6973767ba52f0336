"""Einsum equations and the ranks of MatMul."""

import onnx_ir as ir

from onnxfix.graph import attribute, dims
from onnxfix.graph.operators.einsum import read_equation
from onnxfix.targets.limit import Limit

_BUILT = "built with TensorRT-RTX 1.7"
_DOCS = "onnx-tensorrt 8.5 and 8.6 docs/operators.md"


def _text(node: ir.Node) -> str:
    return attribute(node, "equation", "")


def _ellipses_differ(node: ir.Node) -> bool:
    terms = zip(_text(node).split(","), read_equation(node).inputs, strict=False)
    spans = {sum(map(str.isdigit, labels)) for t, labels in terms if "..." in t.partition("-")[0]}
    return len(spans) > 1


def _vector_times_stack(node: ir.Node) -> bool:
    left, right = (dims(value) or () for value in node.inputs)
    return len(left) == 1 and len(right) > 2


LIMITS = (
    Limit(
        name="matmul-vector",
        operators=("MatMul",),
        reason="drops the wrong axis when it multiplies a vector by a stack of matrices",
        source=f"onnx-tensorrt's importers, 10.1; {_BUILT}",
        run_on="8.5, rtx-1.7",
        applies=_vector_times_stack,
    ),
    Limit(
        name="einsum-upper-case",
        operators=("Einsum",),
        reason="refuses upper-case labels in Einsum",
        run_on="8.5, rtx-1.7",
        applies=lambda node: _text(node) != _text(node).lower(),
    ),
    Limit(
        name="einsum-ellipsis",
        operators=("Einsum",),
        releases="8.5-8.6",
        reason="has no Einsum with an ellipsis",
        source=_DOCS,
        run_on="8.5",
        applies=lambda node: "..." in _text(node),
    ),
    Limit(
        name="einsum-ellipsis",
        operators=("Einsum",),
        releases="10+, rtx",
        reason="needs each ellipsis of an Einsum to stand for the same number of axes",
        source=f"onnx-tensorrt's importers, 10.1; {_BUILT}",
        run_on="rtx-1.7",
        applies=_ellipses_differ,
    ),
    Limit(
        name="einsum-diagonal",
        operators=("Einsum",),
        releases="8.5-8.6",
        reason="has no Einsum that takes a diagonal",
        source=_DOCS,
        run_on="8.5",
        applies=lambda node: any(len({*t}) < len(t) for t in read_equation(node).inputs),
    ),
    Limit(
        name="einsum-broadcast",
        operators=("Einsum",),
        releases="8.5-8.6",
        reason="does not broadcast the operands of Einsum",
        source=_DOCS,
        applies=lambda node: read_equation(node).broadcast_labels(),
    ),
    Limit(
        name="einsum-operands",
        operators=("Einsum",),
        releases="8.5-8.6",
        reason="has no Einsum of more than two operands",
        source="onnx-tensorrt's importers, which split such an Einsum from 10.0 on",
        run_on="8.5",
        applies=lambda node: len(node.inputs) > 2,
    ),
)
