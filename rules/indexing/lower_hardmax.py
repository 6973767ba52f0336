import math

import onnx_ir as ir

from onnxfix.graph import Builder, Expr, attribute
from onnxfix.rewrite import Context, Lowering
from onnxfix.targets.limit import MISSING_OPERATOR

from .._lib import along, iota


class LowerHardmax(Lowering):
    """Replace Hardmax with a comparison of each position against ArgMax.

    TensorRT 8 has no Hardmax, and later releases need the size of its axis to be static.
    """

    name = "lower-hardmax"
    operators = ("Hardmax",)
    limits = (MISSING_OPERATOR, "hardmax-dynamic")
    example = """
        <ir_version: 7, opset_import: ["" : 12]>
        g (float[N,3,L] x) => (float[N,3,L] y) { y = Hardmax<axis=2>(x) }"""
    near_miss = "g (float[N,2] x) => (float[N,2] y) { y = Hardmax(x) }"

    def fix(self, node: ir.Node, op: Builder, context: Context) -> Expr:
        x = op.input(0)
        axis = attribute(node, "axis") % x.rank
        if (node.version or 13) >= 13 or axis == x.rank - 1:
            return _first_maximum(x, axis)
        # Before opset 13, all the axes from `axis` on count as one.
        return _first_maximum(op.Flatten(x, axis=axis), 1).reshape_like(x)


def _first_maximum(x: Expr, axis: int) -> Expr:
    positions = along(iota(x.op, x.dim(axis)), axis, x.rank)
    searched = x
    if not x.shape[axis]:  # ArgMax needs an element, and one at the end wins no tie
        pads = [int(position == x.rank + axis) for position in range(2 * x.rank)]
        searched = x.op.Pad(x, pads, -math.inf)
    return x.op.Equal(positions, x.op.ArgMax(searched, axis=axis)).cast(x.dtype)
