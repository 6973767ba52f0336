"""Unsigned 64-bit arithmetic on the same bits held as INT64."""

import onnx_ir as ir

from onnxfix.graph import Expr
from onnxfix.graph.analysis.bounds import bounds
from onnxfix.targets.element_types import T

from ..barrier import scattered
from ..numbers import in_float

_HALF_SIGN_BIT = 2**62


def is_small(x: Expr) -> bool:
    """Whether signed arithmetic is known to give the same."""
    return bounds(x.value)[0] >= 0


def after_overflow(x: Expr) -> Expr:
    """TensorRT's compiler assumes that signed sums never wrap, and reads `x + 1 < 0` as `x < -1`.

    It cannot look through a barrier.
    """
    return scattered(x)


def flip_sign_bit(x: Expr) -> Expr:
    """Turns unsigned order into signed order, and back."""
    # In two steps that cannot overflow.
    step = x.op.Where(x < 0, x.op.constant(_HALF_SIGN_BIT, T.INT64), -_HALF_SIGN_BIT)
    return x + step + step


def halve(x: Expr) -> Expr:
    half = (x - x.op.Mod(x, 2)) / 2
    return x.op.Where(x < 0, flip_sign_bit(half), half)


def divide(a: Expr, b: Expr) -> Expr:
    """Twice the quotient of half of `a` falls short by at most one."""
    estimate = a.op.Where(b < 0, 0, halve(a) / b * 2)
    rest = after_overflow(a - estimate * b)
    return after_overflow(estimate + (~(flip_sign_bit(rest) < flip_sign_bit(b))).cast(T.INT64))


def to_float(x: Expr, dtype: ir.DataType) -> Expr:
    if is_small(x):
        return x.cast(dtype)
    op, half = x.op, halve(x)
    # The dropped bit still has to break a tie in rounding, so it is kept in the lowest one.
    sticky = half + op.Mod(x, 2) * (1 - op.Mod(half, 2))
    wide = T.DOUBLE if dtype == T.DOUBLE else T.FLOAT
    return op.Where(x < 0, sticky.cast(wide) * 2, x.cast(wide)).cast(dtype)


def from_float(x: Expr) -> Expr:
    x = in_float(x)
    return x.op.Where(x < 2.0**63, x, x - 2.0**64).cast(T.INT64)
