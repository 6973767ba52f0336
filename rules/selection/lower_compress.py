import numpy as np
import onnx_ir as ir

from onnxfix.graph import Builder, Expr, attribute, constant
from onnxfix.rewrite import Context, Lowering

from .._lib import INT64, true_positions


class LowerCompress(Lowering):
    """Replace Compress with a Gather of the positions where the condition holds.

    No TensorRT has Compress. A constant condition gives constant positions and a static shape.
    Otherwise they come from NonZero, which is lowered in turn for a target that lacks it.
    """

    name = "lower-compress"
    operators = ("Compress",)
    example = "g (float[4,2] x, bool[4] keep) => (float[K,2] y) { y = Compress<axis=0>(x, keep) }"

    def fix(self, node: ir.Node, op: Builder, context: Context) -> Expr:
        x, condition = op.input(0), op.input(1)
        axis = attribute(node, "axis")
        if axis is None:
            x, axis = x.reshape(-1), 0
        size = x.dim(axis)
        if (known := constant(condition.value)) is not None and isinstance(size, int):
            return op.Gather(x, op.constant(np.flatnonzero(known[:size]), INT64), axis=axis)
        return op.Gather(x, true_positions(condition.slice(0, 0, size)), axis=axis)
