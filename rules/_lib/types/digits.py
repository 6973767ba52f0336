"""Applying a linear operator to wide integers in pieces that are small enough for it."""

from collections.abc import Callable

from onnxfix.graph import Expr

_BITS = 16


def digit_by_digit(x: Expr, linear: Callable[[Expr], Expr]) -> Expr:
    """`linear(x)`, where `linear` only ever sees numbers of 16 bits."""
    digits = []
    for _ in range(x.dtype.bitwidth // _BITS - 1):
        digits.append(x.op.Mod(x, 2**_BITS))
        x = (x - digits[-1]) / 2**_BITS
    result = linear(x)
    for digit in reversed(digits):
        result = result * 2**_BITS + linear(digit)
    return result
