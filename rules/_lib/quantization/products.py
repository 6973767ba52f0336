"""Exact integer matrix products and convolutions, computed in float32.

An 8-bit code less its zero point has at most eight significant bits, so TF32 holds it exactly.
float32 adds integers exactly up to 2^24, so a sum that could get further is taken in parts.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import reduce
from operator import add
from typing import Any

import numpy as np

from onnxfix.graph import Array, Expr, constant, dims
from onnxfix.graph.analysis.bounds import EXACT_IN_FLOAT
from onnxfix.rewrite import Declined

from ..arrays import swap_axes
from ..numbers import INT32
from .codes import codes_of, numbers

_SPAN = 255
_ALWAYS_EXACT_TERMS = 256  # 256 * 255 * 255 < 2^24
_MOST_SLICES = 16


@dataclass(frozen=True)
class Operand:
    """Codes less their zero point, in float32."""

    values: Expr
    weight: Array | None
    """The same numbers, if they are known before run time."""

    def transpose(self, perm: Sequence[int]) -> "Operand":
        weight = None if self.weight is None else self.weight.transpose(perm or None)
        return Operand(self.values.transpose(perm), weight) if perm else self


def less_zero(x: Expr, zero: Expr | None, trailing_axes: int = 0) -> Operand:
    """A vector of zero points is followed by `trailing_axes` axes of `x`."""
    if x.dtype.bitwidth != 8 or not x.dtype.is_integer():
        raise Declined("only 8-bit integers are multiplied exactly")
    shift = 0 if zero is None else per_channel(numbers(zero), trailing_axes)
    codes, known = constant(x.value), constant(shift.value) if isinstance(shift, Expr) else 0
    weight = None if codes is None or known is None else codes.astype(np.float32) - known
    return Operand(codes_of(x).minus(shift), weight)


def per_channel(values: Expr, trailing_axes: int) -> Expr:
    """Let a vector of scales or zero points broadcast along an axis other than the last."""
    if all(size == 1 for size in values.shape):
        return values.reshape() if values.rank else values
    return values.reshape(-1, *[1] * trailing_axes) if values.rank == 1 else values


def matmul(left: Operand, right: Operand) -> Expr:
    """The product, in int32."""
    a, b = left.values, right.values
    b_axis = -1 if len(dims(b.value) or ()) == 1 else -2
    if right.weight is not None:
        terms = np.moveaxis(right.weight, b_axis, -1)
        parts = _cut(terms.reshape(math.prod(terms.shape[:-1]), terms.shape[-1], 1))
    elif (length := a.shape[-1] or b.shape[b_axis]) is not None:
        parts = _even_parts(length, _ALWAYS_EXACT_TERMS)
    else:
        return _matmul_in_batches(a, b)
    if len(parts) == 1:
        return (a @ b).cast(INT32)
    if len(parts) > _MOST_SLICES:
        return _matmul_in_batches(a, b)
    return reduce(add, ((a.slice(-1, *p) @ b.slice(b_axis, *p)).cast(INT32) for p in parts))


def conv(image: Operand, filters: Operand, settings: Mapping[str, Any]) -> Expr:
    """The convolution, in int32."""
    x, w, weight, op = image.values, filters.values, filters.weight, image.values.op
    channels, *kernel = (w.static_dim(axis) for axis in range(1, w.rank))
    if weight is None:
        weight = np.broadcast_to(np.float32(_SPAN), (1, channels, *kernel))
    parts = _cut(weight.reshape(len(weight), channels, math.prod(kernel)))

    def operands() -> Iterator[tuple[Expr, Expr]]:
        for start, end in parts:
            of_each_group = np.arange(settings.get("group", 1))[:, None] * channels
            picked = (of_each_group + np.arange(start, end)).ravel()
            yield op.Gather(x, picked, axis=1), w.slice(1, start, end)

    pairs = [(x, w)] if len(parts) == 1 else operands()
    # An engine may choose a Winograd kernel, which lands near the integer and not on it.
    return reduce(add, (op.Round(op.Conv(*pair, **settings)).cast(INT32) for pair in pairs))


def _cut(weight: Array) -> list[tuple[int, int]]:
    """Ranges of axis 1 of [outputs, inputs, taps] over which no partial sum passes 2^24.

    The other operand spans 255 and includes 0, so a sum lies within 255 times the larger of the
    positive weights' total and the negative weights' total.
    """
    totals = np.stack([weight.clip(min=0).sum(2), -weight.clip(max=0).sum(2)])
    length = size = weight.shape[1]
    while True:
        parts = _even_parts(length, max(size, 1))
        largest = max(totals[..., a:b].sum(-1, dtype=float).max(initial=0) for a, b in parts)
        if largest * _SPAN <= EXACT_IN_FLOAT:
            return parts
        if size == 1:
            raise Declined("the sum over one channel's kernel can pass 2^24, where float32 rounds")
        size = math.ceil(size / 2)


def _even_parts(length: int, size: int) -> list[tuple[int, int]]:
    return [(start, min(start + size, length)) for start in range(0, max(length, 1), size)]


def _matmul_in_batches(a: Expr, b: Expr) -> Expr:
    """For a sum of any length: its parts become a batch axis."""
    op, vectors = a.op, [axis for axis, x in ((-2, a), (-1, b)) if x.rank == 1]
    rows = _in_parts(a.unsqueeze(0) if a.rank == 1 else a)
    columns = _in_parts(b.unsqueeze(0) if b.rank == 1 else swap_axes(b, -1, -2))
    products = (rows @ swap_axes(columns, -1, -2)).cast(INT32)
    return op.ReduceSum(products, axes=[-3], keepdims=0).squeeze(*vectors)


def _in_parts(x: Expr) -> Expr:
    """[..., rows, length] as [..., parts, rows, 256], filled up with zeros."""
    op, length = x.op, x.dim(-1)
    count = op.vector(length) / _ALWAYS_EXACT_TERMS + 1
    padded = op.Pad(x, op.vector(*[0] * (2 * x.rank - 1), count * _ALWAYS_EXACT_TERMS - length))
    return swap_axes(padded.reshape(*[0] * (x.rank - 1), count, _ALWAYS_EXACT_TERMS), -2, -3)
