import functools
import operator

import onnx_ir as ir

from onnxfix.graph import Builder, Expr
from onnxfix.rewrite import Context, Lowering

from .._lib import in_float


class LowerMean(Lowering):
    """Write a Mean of FP16 or BF16 tensors as a sum and a product.

    From TensorRT 10 on, the parser stores the factor 1/n as 32 bits in a 16-bit constant. The
    engine builds, and multiplies by another number.
    """

    name = "lower-mean"
    limits = ("mean-of-halves",)
    example = "g (float16[8] a, float16[8] b, float16[8] c) => (float16[8] y) { y = Mean(a, b, c) }"
    near_miss = example.replace("float16", "float")

    def fix(self, node: ir.Node, op: Builder, context: Context) -> Expr:
        total = functools.reduce(operator.add, (in_float(op(value)) for value in node.inputs))
        return (total * (1 / len(node.inputs))).cast(op.input(0).dtype)
