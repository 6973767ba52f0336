"""Rewrites that no limit calls for, and that serve only as cures."""

import functools
import itertools
import operator
from collections.abc import Callable
from dataclasses import dataclass

import onnx_ir as ir

from onnxfix.errors import Declined
from onnxfix.graph import Builder, Expr, attribute, dims, is_constant, subgraphs
from onnxfix.graph.operators.windows import Window, windows
from onnxfix.graph.values import HALVES

FP32, SPLIT_KERNEL = "fp32", "split-kernel"
_TILE = (3, 3, 3)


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
    if node.op_type != "Conv" or attribute(node, "group", 1) == 1:
        return False
    kernel = (dims(node.inputs[1]) or ())[2:]
    is_known = node.inputs[1] is not None and is_constant(node.inputs[1])
    return is_known and 3 < max((size or 0 for size in kernel), default=0) < 12


def _in_tiles(node: ir.Node, op: Builder) -> list[Expr]:
    """A convolution is the sum of those with the parts of its kernel, on shifted inputs."""
    axes, weights, bias = windows(node), op.input(1).numpy(), op.optional_input(2)
    before, after = zip(*map(_padding, axes), strict=True)
    padded = op.Pad(op.input(0), pads=[0, 0, *before, 0, 0, *after])
    parts: list[Expr] = []
    for corner in itertools.product(*(range(0, w.kernel, _TILE[w.axis - 2]) for w in axes)):
        x, tile = padded, weights
        for window, start in zip(axes, corner, strict=True):
            end = min(start + _TILE[window.axis - 2], window.kernel)
            cut = (end - window.kernel) * window.dilation
            x = x.slice(window.axis, start * window.dilation, cut or None)
            tile = tile.take(range(start, end), window.axis)
        inputs = x, op.constant(tile), None if parts else bias
        parts += op.again(*inputs, pads=None, auto_pad=None, kernel_shape=None)
    return [functools.reduce(operator.add, parts)]


def _padding(window: Window) -> tuple[int, int]:
    if not window.same:
        return window.before, window.after
    if window.size is None and window.stride > 1:
        raise Declined("its padding depends on a size that is dynamic")
    total = max(window.span - 1 - ((window.size or 1) - 1) % window.stride, 0)
    small, large = total // 2, total - total // 2
    return (small, large) if window.auto_pad == "SAME_UPPER" else (large, small)


OWN_REWRITES = {
    FP32: OwnRewrite(_has_halves, _in_fp32),
    SPLIT_KERNEL: OwnRewrite(_is_large_and_grouped, _in_tiles),
}
