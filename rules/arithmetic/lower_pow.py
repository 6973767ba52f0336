import numpy as np
import onnx_ir as ir

from onnxfix.graph import Builder, Expr, constant, scalar
from onnxfix.rewrite import Context, Declined, Lowering
from onnxfix.targets.element_types import FLOATS, T

from .._lib.types.carriers import carried

_EXPONENT_BITS = 6
_LARGEST_EXPONENT = 2**_EXPONENT_BITS - 1


class LowerPow(Lowering):
    """Compute Pow of integers by repeated squaring, and of mixed types in float32.

    Older releases take only two floats of one type, and TensorRT-RTX rounds a power of an integer
    to 24 bits. An integer base with a fractional or run-time float exponent is declined.
    """

    name = "lower-pow"
    limits = ("pow-types", "pow-through-float")
    example = "g (int64[6] x) => (int64[6] y) <float e = {3}> { y = Pow(x, e) }"
    near_miss = "g (float[6] x) => (float[6] y) <float e = {3}> { y = Pow(x, e) }"

    def fix(self, node: ir.Node, op: Builder, context: Context) -> Expr:
        x, exponent = op.input(0), op.input(1)
        known = constant(exponent.value)
        if x.dtype in FLOATS:
            wide = T.DOUBLE if x.dtype == T.DOUBLE else T.FLOAT
            power = exponent.cast(wide) if known is None else op.constant(known, wide)
            return op.Pow(x.cast(wide), power).cast(x.dtype)
        if exponent.dtype in FLOATS:
            if known is None or not (np.abs(known, dtype=float) < 2**31).all() or (known % 1).any():
                raise Declined("its exponent is not known to be a whole number")
            exponent = op.constant(known, T.INT32)
        number = scalar(exponent.value)
        if number is not None and number > 0 and (not exponent.rank or exponent.rank <= x.rank):
            return _constant_power(x, number)
        if exponent.dtype == T.UINT64 and known is None:
            raise Declined("its UINT64 exponent may be 2^63 or more")
        return _power(x, carried(exponent))


def _constant_power(x: Expr, exponent: int) -> Expr:
    if exponent == 1:
        return x
    root = _constant_power(x, exponent // 2)
    return root * root * x if exponent % 2 else root * root


def _power(x: Expr, exponent: Expr) -> Expr:
    op = x.op
    # Outside this range only -1, 0 and 1 have a power other than 0 that fits, and parity decides.
    outside = (exponent < 0) | (exponent > _LARGEST_EXPONENT)
    rest = op.Where(outside, op.Mod(exponent, 2) + 2, exponent)
    result, square = op.Where(op.Mod(rest, 2) > 0, x, 1), x
    for _ in range(_EXPONENT_BITS - 1):
        rest, square = rest / 2, square * square
        result = op.Where(op.Mod(rest, 2) > 0, result * square, result)
    return op.Where((exponent < 0) & ((x > 1) | (x < -1)), 0, result)
