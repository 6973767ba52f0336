import onnx_ir as ir

from onnxfix.graph import Builder, Expr
from onnxfix.rewrite import Context, Lowering

from .._lib import FLOAT, as_weight


class WidenInstanceNorm(Lowering):
    """Give a 16-bit InstanceNormalization its operands in FP32.

    TensorRT 8.5 and 8.6 read an FP16 scale and bias as FP32, past their end, and early releases
    of 10 refuse BF16.
    """

    name = "widen-instance-norm"
    limits = ("instance-norm-type",)
    example = """
        g (float16[1,2,4,4] x) => (float16[1,2,4,4] y)
        <float16[2] scale = {15360, 16384}, float16[2] bias = {0, 15360}> {
            y = InstanceNormalization(x, scale, bias)
        }
    """
    near_miss = """
        g (float[1,2,4,4] x) => (float[1,2,4,4] y)
        <float[2] scale = {1, 2}, float[2] bias = {0, 1}> {
            y = InstanceNormalization(x, scale, bias)
        }
    """

    def fix(self, node: ir.Node, op: Builder, context: Context) -> Expr:
        wide = (as_weight(op(value).cast(FLOAT)) for value in node.inputs)
        return op.again(*wide)[0].cast(op.input(0).dtype)
