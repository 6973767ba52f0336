"""Sizes, and positions along an axis, written once for static and dynamic sizes."""

import math
from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from onnxfix.graph import Builder, Expr

from .numbers import FLOAT, INT64

_LONGEST_STORED_RANGE = 1024

Size = int | Expr
"""An Expr here is an int64 tensor of shape [1], as `Expr.dim` gives it."""


def as_scalar(op: Builder, size: Size) -> Expr:
    return op.constant(size, INT64) if isinstance(size, int) else size.reshape().cast(INT64)


def iota(op: Builder, size: Size) -> Expr:
    """0, 1, ... size - 1."""
    if isinstance(size, int) and size <= _LONGEST_STORED_RANGE:
        return op.constant(np.arange(size), INT64)
    positions = op.Range(0, as_scalar(op, size), 1)
    positions.value.shape = ir.Shape([size if isinstance(size, int) else None])
    return positions


def real(op: Builder, size: Size) -> Expr:
    return op.vector(size).cast(FLOAT)


def product(sizes: Sequence[Size]) -> Size:
    result: Size = math.prod(size for size in sizes if isinstance(size, int))
    for size in sizes:
        if isinstance(size, Expr):
            result = size if result == 1 else size * result
    return result


def quotient(size: Size, divisor: int) -> Size:
    """`size // divisor`, for a size that is not negative."""
    if divisor == 1:
        return size
    return size // divisor if isinstance(size, int) else size / divisor


def at_least(size: Size, least: int) -> Size:
    return max(size, least) if isinstance(size, int) else size.op.Max(size, least)


def clamp(x: Expr, low: float | Expr, high: float | Expr) -> Expr:
    """Unlike Clip, it takes bounds of shape [1], and integers on every TensorRT."""
    return x.op.Min(x.op.Max(x, low), high)


def inside(positions: Expr, size: Size) -> Expr:
    return (positions > -1) & (positions < size)


def along(table: Expr, axis: int, rank: int) -> Expr:
    """A table whose first axis stands for `axis` of a tensor of `rank`, shaped to broadcast."""
    return table.unsqueeze(*range(table.rank, table.rank + rank - 1 - axis % rank))


def shaped_like(flat: Expr, x: Expr) -> Expr:
    """`flat` in the shape of `x`, which may be empty along any axis."""
    # On the first axis, a zero that copies the size of `flat` comes to the same.
    is_literal = not all(x.shape[1:])
    return x.op.Reshape(flat, x.op.vector(*x.sizes()), allowzero=1 if is_literal else None)
