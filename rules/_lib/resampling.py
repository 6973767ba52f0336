"""Which pixels a Resize reads. Floats are float32, to round as a runtime's do."""

import onnx_ir as ir

from onnxfix.graph import Expr, attribute
from onnxfix.rewrite import Declined

from .numbers import INT64

_TIE = 1e-6  # onnxruntime takes a position this close to a half for a tie


def source_positions(
    mode: str, index: Expr, size: Expr, new_size: Expr, scale: Expr, crop: tuple[Expr, Expr] | None
) -> Expr:
    """Where in the input the output's pixels at `index` lie, by coordinate_transformation_mode."""
    op = index.op
    steps = op.Max(new_size - 1, 1)
    if crop is not None:
        start, end = crop
        spread = start * (size - 1) + index * (end - start) * (size - 1) / steps
        return op.Where(new_size > 1, spread, (start + end) * 0.5 * (size - 1))
    centre = (index + 0.5) / scale
    match mode:
        case "asymmetric":
            return index / scale
        case "align_corners":
            return index * (size - 1) / steps
        case "tf_half_pixel_for_nn":
            return centre
        case "half_pixel":
            return centre - 0.5
        case "pytorch_half_pixel":
            return op.Where(new_size > 1, centre - 0.5, 0)
        case "half_pixel_symmetric":
            return size / 2 * (1 - new_size / (scale * size)) + centre - 0.5
    raise Declined(f"{mode!r} is not a coordinate transformation")


def nearest_pixel(node: ir.Node, position: Expr, scale: Expr) -> Expr:
    """It may lie outside the input."""
    op = position.op
    below = op.Floor(position)
    match attribute(node, "nearest_mode"):
        case "floor":
            index = below
        case "ceil":
            index = op.Ceil(position)
        case "round_prefer_ceil":
            index = op.Where(position - below < 0.5 - _TIE, below, below + 1)
        case "round_prefer_floor":
            index = op.Where(position - below > 0.5 + _TIE, below + 1, below)
        case _:  # opset 10 has no such attribute
            index = op.Where(scale < 1, op.Ceil(position), below)
    return index.cast(INT64)
