import operator

import onnx_ir as ir

from onnxfix.graph import Builder, Expr, attribute
from onnxfix.rewrite import Context, Lowering

from .._lib import widened
from .._lib.scans import scan


class LowerCumProd(Lowering):
    """Compute CumProd in log2(n) multiplications of the whole tensor.

    No TensorRT has CumProd. Each pass multiplies every element by the one twice as far back as in
    the pass before. Unlike Exp(CumSum(Log(x))), this holds for zeros, negatives and integers.
    A dynamic axis gets 30 passes, which are enough for 2^30 elements along it.
    """

    name = "lower-cumprod"
    operators = ("CumProd",)
    example = """
        <ir_version: 13, opset_import: ["" : 26]>
        g (float[2,6] x) => (float[2,6] y) <int64 axis = {1}> { y = CumProd(x, axis) }"""

    def fix(self, node: ir.Node, op: Builder, context: Context) -> Expr:
        original = op.input(0)
        axis = op.input(1).numpy().item() % original.rank
        x = widened(original)
        if attribute(node, "reverse"):
            x = x.slice(axis, None, None, -1)
        if attribute(node, "exclusive"):
            pads = [int(position == axis) for position in range(2 * x.rank)]
            x = op.Pad(x, pads, 1).slice(axis, 0, -1)
        products = scan(x, axis, operator.mul)
        if attribute(node, "reverse"):
            products = products.slice(axis, None, None, -1)
        return products.cast(original.dtype)
