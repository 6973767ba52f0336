"""Rewrites that no limit calls for, and that serve only as cures."""

from collections.abc import Callable
from dataclasses import dataclass

import onnx_ir as ir

from onnxfix.graph import Builder, Expr, attribute, dims, is_constant, subgraphs
from onnxfix.graph.values import HALVES

FP32, SPLIT_GROUPS = "fp32", "split-groups"
_USUAL_KERNEL = 3
_VECTOR = 8


@dataclass(frozen=True)
class OwnRewrite:
    suits: Callable[[ir.Node], bool]
    fix: Callable[[ir.Node, Builder], list[Expr]]


def _has_halves(node: ir.Node) -> bool:
    values = (value for value in (*node.inputs, *node.outputs) if value is not None)
    is_plain = not subgraphs(node) and node.op_type not in ("Cast", "Constant")
    return is_plain and any(value.dtype in HALVES for value in values)


def _in_fp32(node: ir.Node, op: Builder) -> list[Expr]:
    wide = (op(v).cast(ir.DataType.FLOAT) if v and v.dtype in HALVES else v for v in node.inputs)
    pairs = zip(op.again(*wide), node.outputs, strict=True)
    return [new.cast(old.dtype) if old.dtype and old.dtype in HALVES else new for new, old in pairs]


def _is_large_and_grouped(node: ir.Node) -> bool:
    if node.op_type != "Conv" or not all(is_constant(v) for v in node.inputs[1:] if v is not None):
        return False
    return _USUAL_KERNEL < _kernel(node) < attribute(node, "group", 1)


def rival_convolutions(graph: ir.Graph) -> tuple[ir.Node, ir.Node] | None:
    """One that can be split, and another with as many groups and a different kernel."""
    convolutions = [node for node in graph if node.op_type == "Conv"]
    for node in filter(_is_large_and_grouped, convolutions):
        for other in convolutions:
            is_as_wide = attribute(other, "group", 1) == attribute(node, "group")
            if is_as_wide and _kernel(other) != _kernel(node):
                return node, other
    return None


def _in_two_parts(node: ir.Node, op: Builder) -> list[Expr]:
    """The groups are divided by the kernel's size, so that two convolutions which differ only in
    that no longer have results of one shape."""
    groups, weights, bias = attribute(node, "group"), op.input(1).numpy(), op.optional_input(2)
    first = _kernel(node) * (_VECTOR if groups > 2 * _VECTOR * _kernel(node) else 1)
    reads, makes, parts = weights.shape[1], len(weights) // groups, []
    for start, end in ((0, first), (first, groups)):
        x, own = op.input(0).slice(1, start * reads, end * reads), slice(start * makes, end * makes)
        offsets = None if bias is None else op.constant(bias.numpy()[own])
        parts += op.again(x, op.constant(weights[own]), offsets, group=end - start)
    return [op.Concat(*parts, axis=1)]


def _kernel(node: ir.Node) -> int:
    return max((size or 0 for size in (dims(node.inputs[1]) or ())[2:]), default=0)


OWN_REWRITES = {
    FP32: OwnRewrite(_has_halves, _in_fp32),
    SPLIT_GROUPS: OwnRewrite(_is_large_and_grouped, _in_two_parts),
}
