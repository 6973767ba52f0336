import math

import numpy as np
import onnx_ir as ir

from onnxfix.graph import Builder, Expr, attribute
from onnxfix.graph.operators.windows import Window, windows
from onnxfix.rewrite import Context, Lowering
from onnxfix.targets.limit import MISSING_OPERATOR

from .._lib import Size, along, folded, in_float, iota, product, quotient
from .._lib.interpolation import image_numbers, interpolate, taps_round, zero_bordered


class LowerDeformConv(Lowering):
    """Compute DeformConv by gathering its samples, followed by a 1x1 Conv.

    Only classic TensorRT from 10.1 has it, as a plugin, for two axes and symmetric padding. The
    replacement covers masks, groups, offset groups and any number of axes. It holds one copy of the
    input for each element of the kernel, and computes positions in FP32.
    """

    name = "lower-deform-conv"
    operators = ("DeformConv",)
    limits = (MISSING_OPERATOR, "deform-conv-geometry")
    example = """
        <ir_version: 9, opset_import: ["" : 19]>
        g (float[1,1,4,4] x, float[1,8,3,3] offsets) => (float[1,1,3,3] y)
        <float[1,1,2,2] w = {1, 2, 3, 4}> {
            y = DeformConv(x, w, offsets)
        }
    """

    def fix(self, node: ir.Node, op: Builder, context: Context) -> Expr:
        x, offsets, axes = op.input("X"), op.input("offset"), windows(node)
        batch, channels, *sizes = x.sizes()
        groups, out = attribute(node, "offset_group"), offsets.sizes()[2:]
        elements, points = math.prod(window.kernel for window in axes), product(out)
        image = in_float(x).reshape(batch * groups, quotient(channels, groups), *sizes)
        offsets = in_float(offsets).reshape(batch * groups, elements, len(axes), *out)
        taps = []
        for i in range(len(axes)):
            position = op.Gather(offsets, i, axis=2) + _undeformed(op, axes, i, out, image.dtype)
            taps.append(taps_round(position.reshape(0, -1)))
        bordered, taps = zero_bordered(image, taps)
        samples = interpolate(bordered, image_numbers(image), taps).transpose([0, 2, 1])
        if (mask := op.optional_input("mask")) is not None:
            samples = samples * in_float(mask).reshape(
                batch * groups, 1, -1, rest=elements * points
            )
        columns = samples.reshape(batch, channels * elements, points, 1).cast(x.dtype)
        w = folded(op.input("W").reshape(0, -1, 1, 1))
        y = op.Conv(columns, w, op.optional_input("B"), group=attribute(node, "group"))
        return y.reshape(batch, w.dim(0), *out)


def _undeformed(
    op: Builder, axes: list[Window], i: int, out: list[Size], dtype: ir.DataType
) -> Expr:
    """Where a plain Conv reads along axis `i`, to broadcast over [kernel elements, *out]."""
    window = axes[i]
    element = np.indices([axis.kernel for axis in axes])[i].reshape(-1, *[1] * len(axes))
    starts = folded(along(iota(op, out[i]) * window.stride - window.before, i, len(axes)))
    return folded((starts + element * window.dilation).cast(dtype))
