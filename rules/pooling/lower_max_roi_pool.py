import math

import numpy as np
import onnx_ir as ir

from onnxfix.graph import Builder, Expr, attribute
from onnxfix.rewrite import Context, Declined, Lowering

from .._lib import FLOAT, INT64, Size, iota

MAX_ELEMENTS = 1 << 29


class LowerMaxRoiPool(Lowering):
    """Compute MaxRoiPool as masked maxima over rows, then columns.

    TensorRT has no MaxRoiPool. Each row of cells of each region looks at the whole feature map, so
    the rewrite is declined when that is known to exceed 2^29 elements in all.
    """

    name = "lower-max-roi-pool"
    operators = ("MaxRoiPool",)
    example = """
        g (float[1,2,8,8] x) => (float[2,2,2,2] y)
        <float[2,5] regions = {0, 0, 0, 5, 6, 0, 1, 2, 7, 4}> {
            y = MaxRoiPool<pooled_shape=[2,2]>(x, regions)
        }
    """

    def fix(self, node: ir.Node, op: Builder, context: Context) -> Expr:
        x, regions = op.input(0), op.input(1).cast(FLOAT)
        down, across = attribute(node, "pooled_shape")
        if math.prod(n or 1 for n in (regions.shape[0], down, *x.shape[1:])) > MAX_ELEMENTS:
            raise Declined("masking the feature map for this many regions is too costly")
        scaled = regions * attribute(node, "spatial_scale")
        corners = op.Sign(scaled) * op.Floor(abs(scaled) + 0.5)  # halves round away from zero
        rows, columns = _cells(corners, 2, down, x.dim(2)), _cells(corners, 1, across, x.dim(3))
        maps = op.Gather(x, op.Gather(regions, 0, axis=1).cast(INT64))
        masked = op.Where(rows.unsqueeze(1, 4), maps.unsqueeze(2), x.dtype.min)
        strips = op.ReduceMax(masked, axes=[3])
        masked = op.Where(columns.unsqueeze(1, 2), strips, x.dtype.min)
        heights, widths = (op.ReduceMax(m.cast(FLOAT), axes=[2]) for m in (rows, columns))
        if not all(x.shape[2:]):  # the maximum of no pixels is minus infinity
            heights, widths = op.Relu(heights), op.Relu(widths)
        filled = (heights * widths.transpose([0, 2, 1])).unsqueeze(1) > 0
        return op.Where(filled, op.ReduceMax(masked, axes=[4], keepdims=0), 0)


def _cells(corners: Expr, column: int, count: int, size: Size) -> Expr:
    """[regions, count, size]: which pixels each cell covers along one axis."""
    op = corners.op
    first, last = (corners.slice(1, at, at + 1).unsqueeze(2) for at in (column, column + 2))
    length, cell = op.Max(last - first + 1, 1) / count, np.arange(count)[:, None]
    pixel = iota(op, size).cast(FLOAT) - first
    return ~(pixel < op.Floor(cell * length)) & (pixel < op.Ceil((cell + 1) * length))
