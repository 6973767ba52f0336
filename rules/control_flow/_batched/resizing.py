"""A Resize whose sizes or region vary: each pixel that is read is interpolated on demand."""

from dataclasses import replace

import onnx_ir as ir

from onnxfix.graph import Expr, attribute, scalar
from onnxfix.graph.operators.resizing import kept_axes, listed_axes, sizes_of, transformation
from onnxfix.rewrite import Declined

from ..._lib import FLOAT, Size, in_float
from ..._lib.interpolation import Tap, taps_round
from ..._lib.resampling import nearest_pixel, source_positions
from .step import Step
from .values import Indices, Ragged, gathered, per_iteration, positions, replaced, spread, varies

_Crop = tuple[Expr, Expr] | None


def resize(step: Step) -> Ragged:
    node, x = step.node, step.ragged()
    axes, dtype = listed_axes(node), step.op(node.inputs[0]).dtype
    special = attribute(node, "antialias") or attribute(node, "exclude_outside")
    if special or attribute(node, "keep_aspect_ratio_policy", "stretch") != "stretch":
        raise Declined("it has antialias, exclude_outside or an aspect ratio policy")
    if sizes_of(node) is None or not dtype.is_floating_point():
        raise Declined("it does not resize floats to given sizes")
    if transformation(node) == "tf_half_pixel_for_nn":
        raise Declined("it has tf_half_pixel_for_nn")
    # The last axis goes first, so that the largest Gather copies whole rows.
    for position, axis in reversed(list(enumerate(axes))):
        crop = _crop(step, position, len(axes))
        is_whole = crop is None or [scalar(end.value) for end in crop] == [0, 1]
        if axis not in kept_axes(node) or not is_whole:
            new_size = step.result_shape()[axis] or step.entry("sizes", position)
            x = _stretched(step, x, axis, new_size, crop)
    return replace(x, read=lambda indices: x.read(indices).cast(dtype))


def _crop(step: Step, position: int, count: int) -> _Crop:
    if transformation(step.node) != "tf_crop_and_resize":
        return None
    start, end = (step.entry("roi", at).cast(FLOAT) for at in (position, position + count))
    return start, end


def _stretched(step: Step, x: Ragged, axis: int, new_size: Size, crop: _Crop) -> Ragged:
    op, node = step.op, step.node
    size = per_iteration(op, x.sizes[axis])
    old, new = size.cast(FLOAT), per_iteration(op, new_size).cast(FLOAT)
    reads_whole = x.is_stacked and not varies(size)

    def read(indices: Indices) -> Expr:
        index = positions(op, indices[axis], new_size).cast(FLOAT)
        scale = op.Max(new, 1) / op.Max(old, 1)
        where = source_positions(transformation(node), index, old, new, scale, crop)
        whole = x.read(replaced(indices, axis, None)) if reads_whole else None
        terms = []
        for pixel, weight in _taps(node, where, scale):
            inside = op.Min(op.Max(pixel, 0), size - 1)
            if whole is None:
                term = in_float(x.read(replaced(indices, axis, inside)))
            else:
                term = in_float(
                    gathered(whole, step.trips, replaced([None] * x.rank, axis, inside))
                )
            if weight is not None:
                term *= spread(weight, axis, x.rank).cast(term.dtype)
            terms.append(term)
        result = sum(terms[1:], terms[0])
        if crop is None:
            return result
        outside = spread((where < 0) | (where > old - 1), axis, x.rank)
        return op.Where(outside, attribute(node, "extrapolation_value"), result)

    return replace(x, sizes=replaced(x.sizes, axis, new_size), read=read)


def _taps(node: ir.Node, where: Expr, scale: Expr) -> list[Tap]:
    if (mode := attribute(node, "mode")) == "nearest":
        return [(nearest_pixel(node, where, scale), None)]
    return taps_round(where, mode, attribute(node, "cubic_coeff_a"))
