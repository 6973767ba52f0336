import math

import onnx_ir as ir

from onnxfix.graph import Builder, Expr, attribute
from onnxfix.graph.operators.windows import windows
from onnxfix.rewrite import Context, Lowering

from .._lib import along, product, quotient
from .._lib.windows import Slider, count


class LowerDynamicConv(Lowering):
    """Compute a Conv with a varying number of filters as a matrix product.

    TensorRT takes a kernel that is computed at run time, but not one whose shape changes, as in
    mask heads that predict a filter for each detection. The input is copied once for each element
    of the kernel, whose height and width must be static.
    """

    name = "lower-dynamic-conv"
    operators = ("Conv",)
    limits = ("conv-dynamic-kernel",)
    example = "g (float[1,2,4,4] x, float[M,2,2,2] w) => (float[1,M,3,3] y) { y = Conv(x, w) }"
    near_miss = example.replace("M", "3")

    def fix(self, node: ir.Node, op: Builder, context: Context) -> Expr:
        x, w, axes = op.input(0), op.input(1), windows(node)
        groups, batch, filters = attribute(node, "group"), x.dim(0), w.dim(0)
        out = [count(window, x.dim(window.axis)) for window in axes]
        patches = x
        for window in reversed(axes):  # each axis becomes its windows, then their elements
            patches = Slider.over(x, window).read(patches, 0)
        order = [0, 1, *range(3, patches.rank, 2), *range(2, patches.rank, 2)]
        depth = quotient(x.dim(1), groups) * math.prod(window.kernel for window in axes)
        columns = patches.transpose(order).reshape(batch, groups, depth, product(out))
        rows = w.reshape(groups, -1, depth, rest=quotient(filters, groups))
        y = (rows @ columns).reshape(batch, filters, *out)
        bias = op.optional_input("B")
        return y if bias is None else y + along(bias, 1, x.rank)
