"""How a number is held: in which type, and whether as a weight."""

import numpy as np
import onnx_ir as ir

from onnxfix.graph import HALVES, Expr, constant, stored

FLOAT, INT32, INT64 = ir.DataType.FLOAT, ir.DataType.INT32, ir.DataType.INT64
INT8, UINT8 = ir.DataType.INT8, ir.DataType.UINT8

_WIDER = {
    **dict.fromkeys((ir.DataType.BOOL, INT8, UINT8), INT32),
    **dict.fromkeys((ir.DataType.INT16, ir.DataType.UINT16), INT32),
    **dict.fromkeys(HALVES, FLOAT),
    ir.DataType.UINT32: INT64,
}


def as_weight(x: Expr) -> Expr:
    """`x` as a weight, if it does not depend on the model's inputs."""
    array = None if stored(x.value) is not None else constant(x.value)
    return x if array is None else x.op.constant(array)


def folded(x: Expr) -> Expr:
    """Like `as_weight`, but leaves 16-bit floats: their rounding would count as an error."""
    return x if x.value.dtype in HALVES else as_weight(x)


def in_float(x: Expr) -> Expr:
    """`x` in FLOAT or DOUBLE, which are safe to accumulate in."""
    return x if x.dtype == ir.DataType.DOUBLE else x.cast(FLOAT)


def widened(x: Expr) -> Expr:
    """The same values, in a type that every comparison and reduction accepts."""
    return x.cast(_WIDER.get(x.dtype, x.dtype))


def extreme(x: Expr, highest: bool) -> Expr:
    """The highest or lowest value of the type of `x`."""
    if x.dtype.is_floating_point():
        return x.op.constant(np.inf if highest else -np.inf, x.dtype)
    return x.op.constant(x.dtype.max if highest else x.dtype.min, x.dtype)
