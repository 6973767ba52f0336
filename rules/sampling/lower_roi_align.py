import functools
import math
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from onnxfix.graph import Builder, Expr, attribute
from onnxfix.rewrite import Context, Declined, Lowering
from onnxfix.targets.capabilities import SKIPS_EMPTY_KERNELS
from onnxfix.targets.limit import MISSING_OPERATOR

from .._lib import FLOAT, INT64, Size, clamp, in_float, iota, product, real
from .._lib.interpolation import Tap, taps_round, tent, weighted_pixels

MAX_ELEMENTS = 1 << 29
# Adaptive samples are over half a pixel apart, so a pixel's reach of 2 holds at most five.
_SAMPLES_IN_REACH = 6


class LowerRoiAlign(Lowering):
    """Compute RoiAlign with gathers or matrix products.

    The parser needs a plugin for it, which TensorRT-RTX did not find. With a sampling_ratio, the
    four pixels round each sample are gathered. With the adaptive ratio of 0, each region becomes
    two weight matrices over the whole feature map, which is far more work: that is declined when
    an intermediate tensor is known to exceed 2^29 elements, and in "max" mode. The zeros in those
    matrices carry a NaN or an infinity anywhere in the map to every region.

    For TensorRT-RTX, a varying number of regions gets one spare. A pyramid level with none would
    otherwise make the results of another level zero.
    """

    name = "lower-roi-align"
    operators = ("RoiAlign",)
    limits = (MISSING_OPERATOR, "roi-align-plugin")
    example = """
        g (float[1,2,8,8] x) => (float[2,2,3,3] y)
        <float[2,4] boxes = {0, 0, 5, 6, 1.5, 2, 7, 4}, int64[2] images = {0, 0}> {
            y = RoiAlign<output_height=3, output_width=3, sampling_ratio=2>(x, boxes, images)
        }
    """

    def fix(self, node: ir.Node, op: Builder, context: Context) -> Expr:
        boxes, images = op.input(1).cast(FLOAT), op.input(2).cast(INT64)
        count = images.dim(0)
        if isinstance(count, int) or not context.target.includes(SKIPS_EMPTY_KERNELS):
            return _pooled(node, boxes, images, context)
        box, image = op.constant(np.zeros((1, 4), np.float32)), op.constant([0], INT64)
        if not isinstance(batch := op.input(0).dim(0), int):  # an empty batch has no image for it
            box, image = box.slice(0, 0, batch), image.slice(0, 0, batch)
        boxes, images = op.Concat(boxes, box, axis=0), op.Concat(images, image, axis=0)
        return _pooled(node, boxes, images, context).slice(0, 0, count)


def _pooled(node: ir.Node, boxes: Expr, images: Expr, context: Context) -> Expr:
    x, boxes = boxes.op.input(0), boxes * attribute(node, "spatial_scale")
    rows = _bins(node, boxes, 1, attribute(node, "output_height"), x.dim(2))
    columns = _bins(node, boxes, 0, attribute(node, "output_width"), x.dim(3))
    ratio, is_max = attribute(node, "sampling_ratio"), attribute(node, "mode") == "max"
    if ratio > 0:
        return _sampled(in_float(x), images, rows, columns, ratio, is_max).cast(x.dtype)
    if is_max:
        raise Declined("its number of samples depends on the boxes; set a sampling_ratio")
    context.assume("the feature map is finite")
    return _adaptive(in_float(x), images, rows, columns).cast(x.dtype)


@dataclass(frozen=True)
class _Bins:
    """The cells of every region along one axis of the image."""

    starts: Expr
    """[regions, count, 1]"""
    length: Expr
    """[regions, 1, 1]"""
    count: int
    size: Size

    def within(self, position: Expr) -> tuple[Expr, Expr]:
        """A position moved into the image, and 0 if it lay over a pixel outside, else 1."""
        size = real(position.op, self.size)
        beyond = (position < -1) | (position > size)
        return clamp(position, 0, size - 1), (~beyond).cast(FLOAT)

    def taps(self, ratio: int, free_axis: int, dtype: ir.DataType) -> list[Tap]:
        """Of shape [regions, count * ratio], with an axis of 1 put in for the other direction."""
        position = self.starts + (np.arange(ratio) + 0.5) * self.length / ratio
        position, counts = self.within(position.reshape(0, self.count * ratio).unsqueeze(free_axis))
        return [
            (clamp(index, 0, self.size - 1), (counts * weight).cast(dtype))
            for index, weight in taps_round(position)
        ]

    def matrix(self) -> Expr:
        """[regions, count, size]: each pixel's share in each cell's mean."""
        op = self.length.op
        length, starts = self.length.unsqueeze(3), self.starts.unsqueeze(3)
        samples, pixel = op.Ceil(length), iota(op, self.size).cast(FLOAT).unsqueeze(1)
        divisor = op.Max(samples, 1)
        step = op.Max(length / divisor, 0.5)  # a cell with a shorter step has one sample
        first = clamp(op.Floor((pixel - 1 - starts) / step - 0.5), 0, divisor - 1)
        sample = first + np.arange(_SAMPLES_IN_REACH)
        position, counts = self.within(starts + (sample + 0.5) * length / divisor)
        shares = op.Where(sample < samples, tent(position - pixel) * counts / divisor, 0)
        return op.ReduceSum(shares, axes=[3], keepdims=0)


def _bins(node: ir.Node, boxes: Expr, column: int, count: int, size: Size) -> _Bins:
    op = boxes.op
    start, end = (boxes.slice(1, at, at + 1).unsqueeze(2) for at in (column, column + 2))
    if attribute(node, "coordinate_transformation_mode") == "half_pixel":
        start, end = start - 0.5, end - 0.5
        length = (end - start) / count
    else:
        length = op.Max(end - start, 1) / count
    return _Bins(start + np.arange(count)[:, None] * length, length, count, size)


def _sampled(x: Expr, images: Expr, rows: _Bins, columns: _Bins, ratio: int, is_max: bool) -> Expr:
    op, taps = x.op, [rows.taps(ratio, 2, x.dtype), columns.taps(ratio, 1, x.dtype)]
    corners = weighted_pixels(x, images.unsqueeze(1, 2), taps)
    samples = functools.reduce(op.Max if is_max else op.Add, corners)
    cells = samples.reshape(0, rows.count, ratio, columns.count, ratio, x.dim(1))
    pooled = (op.ReduceMax if is_max else op.ReduceMean)(cells, axes=[2, 4], keepdims=0)
    return pooled.transpose([0, 3, 1, 2])


def _adaptive(x: Expr, images: Expr, rows: _Bins, columns: _Bins) -> Expr:
    op, (batch, channels, height, width) = x.op, x.sizes()
    partial = (images.dim(0), rows.count, channels, width)
    if math.prod(size for size in partial if isinstance(size, int)) > MAX_ELEMENTS:
        raise Declined("adaptive sampling of this many regions is too costly; set a sampling_ratio")
    # Stacking the images saves a copy of the feature map for each region.
    stacked = x.transpose([0, 2, 1, 3]).reshape(product([batch, height]), -1, rest=channels * width)
    chosen = op.Equal(images.unsqueeze(1, 2, 3), iota(op, batch).unsqueeze(1))
    down = op.Where(chosen, rows.matrix().unsqueeze(2), 0).reshape(0, 0, product([batch, height]))
    strips = (down.cast(x.dtype) @ stacked).reshape(0, rows.count * channels, width)
    cells = strips @ columns.matrix().cast(x.dtype).transpose([0, 2, 1])
    return cells.reshape(0, rows.count, channels, columns.count).transpose([0, 2, 1, 3])
