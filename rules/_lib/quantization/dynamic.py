"""Quantisation to the range that a tensor has at run time."""

from onnxfix.graph import Expr

from ..numbers import FLOAT


def quantize_dynamically(x: Expr) -> tuple[Expr, Expr, Expr]:
    """DynamicQuantizeLinear's codes, scale and zero point, all in float32."""
    op, x = x.op, x.cast(FLOAT)
    low = op.Min(op.ReduceMin(x, keepdims=0), 0)
    high = op.Max(op.ReduceMax(x, keepdims=0), 0)
    scale = op.Where(high > low, (high - low) / 255, 1)
    zero = op.Round(op.Clip(-low / scale, 0, 255))
    # The scale again, for each element. TensorRT turns a division by one number into a product
    # with its reciprocal, which rounds a near tie the other way.
    divisor = op.Max(op.Min(x, 0), scale)
    return op.Clip(op.Round(x / divisor) + zero, 0, 255), scale, zero
