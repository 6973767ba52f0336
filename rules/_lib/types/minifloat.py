"""Rounding to an 8- or 4-bit float, computed in float32."""

import math
from typing import NamedTuple

import onnx_ir as ir

from onnxfix.graph import Expr
from onnxfix.rewrite import Declined
from onnxfix.targets.element_types import T


class Format(NamedTuple):
    mantissa_bits: int
    smallest_normal: float
    largest: float
    overflow: float
    """What a value above the largest becomes without saturation."""


MINIFLOATS = {
    T.FLOAT8E4M3FN: Format(3, 2.0**-6, 448.0, math.nan),
    T.FLOAT8E5M2: Format(2, 2.0**-14, 57344.0, math.inf),
    T.FLOAT4E2M1: Format(1, 1.0, 6.0, 6.0),
}
# The FNUZ types are met only as quantised codes, and have no carrier.
SMALL_FLOATS = MINIFLOATS | {
    T.FLOAT8E4M3FNUZ: Format(3, 2.0**-7, 240.0, math.nan),
    T.FLOAT8E5M2FNUZ: Format(2, 2.0**-15, 57344.0, math.nan),
}


def round_to_minifloat(x: Expr, dtype: ir.DataType, saturate: bool) -> Expr:
    if x.dtype == T.DOUBLE:
        raise Declined("going through float32 would round a DOUBLE twice")
    op, form, x = x.op, SMALL_FLOATS[dtype], x.cast(T.FLOAT)
    size = abs(x)
    binade = op.constant(form.smallest_normal, T.FLOAT)
    for jump in (16, 8, 4, 2, 1):  # a binary search, because Log is not exact
        higher = binade * 2.0**jump
        binade = op.Where(size < higher, binade, higher)
    step = binade * 2.0**-form.mantissa_bits
    rounded = op.Round(x / step) * step
    ceiling = form.largest if saturate else form.overflow
    return op.Where(abs(rounded) > form.largest, op.Sign(x) * ceiling, rounded)
