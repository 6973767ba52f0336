"""Converts between a type that TensorRT lacks and its carrier: a wider type that it has.

A rewritten node ends in a Cast back to its own type. The next node skips that Cast, which is
then unused, so a chain is cast only at its two ends.
"""

import onnx_ir as ir

from onnxfix.graph import Expr, attribute, constant, producer
from onnxfix.graph.analysis.bounds import bounds, is_whole, remember_bounds, type_bounds, within
from onnxfix.rewrite import Declined
from onnxfix.targets.element_types import FLOATS, T

from .minifloat import MINIFLOATS, round_to_minifloat
from .uint64 import from_float, to_float

CARRIERS = {
    **dict.fromkeys((T.INT2, T.UINT2, T.INT4, T.UINT4), T.INT32),
    **dict.fromkeys((T.INT8, T.UINT8, T.INT16, T.UINT16), T.INT32),
    T.UINT32: T.INT64,
    T.UINT64: T.INT64,  # as the same 64 bits
    **dict.fromkeys(MINIFLOATS, T.FLOAT),
}
LOSSLESS = "lossless"
"""In `Node.meta` of a Cast whose input is known to fit."""


def carried(x: Expr) -> Expr:
    """`x` in its carrier type, or `x` itself when it needs none."""
    if x.dtype not in CARRIERS:
        return x
    return held(x, CARRIERS[x.dtype]).cast(CARRIERS[x.dtype])


def held(x: Expr, default: ir.DataType) -> Expr:
    """`x` in whichever supported type already holds it, or else in `default`."""
    op = x.op
    if (array := constant(x.value)) is not None:
        return op.constant(array.astype(default.numpy()))
    cast = producer(x.value, "Cast")
    if cast is None:
        return x.cast(default)
    source = op(cast.inputs[0])
    if cast.meta.get(LOSSLESS):
        return source
    if x.dtype in MINIFLOATS:
        return round_to_minifloat(carried(source), x.dtype, attribute(cast, "saturate", 1))
    already_held = source.dtype == T.FLOAT and x.dtype.bitwidth <= 8 and is_whole(source.value)
    if already_held and within(bounds(source.value), type_bounds(x.dtype)):
        return source
    return converted(source, x.dtype)


def converted(x: Expr, dtype: ir.DataType) -> Expr:
    """What Cast makes of `x`, in the carrier of `dtype` if that needs one."""
    carrier = CARRIERS.get(dtype, dtype)
    source = held(x, CARRIERS[x.dtype]) if x.dtype in CARRIERS else x
    if x.dtype == T.UINT64 and dtype in FLOATS:
        return to_float(source, dtype)
    if not dtype.is_integer():
        return source.cast(carrier)
    if x.dtype.is_floating_point() and dtype.bitwidth < 8:
        raise Declined(f"runtimes differ on how a float is rounded to {dtype.name}")
    if source.dtype in FLOATS and dtype == T.UINT64:
        return from_float(source)
    return wrapped(source if source.dtype == T.INT64 else source.cast(carrier), dtype).cast(carrier)


def wrapped(x: Expr, dtype: ir.DataType) -> Expr:
    """The integers `x`, wrapped round into the range of `dtype`."""
    low, high = map(int, type_bounds(dtype))
    if dtype.bitwidth >= x.dtype.bitwidth or within(bounds(x.value), (low, high)):
        return x
    span = high - low + 1
    return x.op.Mod(x - low, span) + low if low else x.op.Mod(x, span)


def from_carrier(x: Expr, dtype: ir.DataType) -> Expr:
    """Back from a carrier to `dtype`, whose range `x` must be in."""
    if dtype not in CARRIERS:
        return x.cast(dtype)
    result = x.op.Cast(x, to=dtype)
    mark_lossless(result.value)
    return result


def mark_lossless(result: ir.Value) -> None:
    """Record that the Cast which makes `result` loses nothing."""
    cast = result.producer()
    assert cast is not None and cast.inputs[0] is not None
    cast.meta[LOSSLESS] = True
    if result.dtype != T.UINT64:
        remember_bounds(cast.inputs[0], type_bounds(result.dtype))
