import onnx_ir as ir

from onnxfix.graph import Builder, Expr
from onnxfix.rewrite import Context, Lowering


class LowerVectorMatMul(Lowering):
    """Multiply a vector by a stack of matrices as a matrix of one row.

    TensorRT's parser removes the first axis of the product instead of the vector's, and fails on
    the shape.
    """

    name = "lower-vector-matmul"
    limits = ("matmul-vector",)
    example = "g (float[4] a, float[2,4,3] b) => (float[2,3] y) { y = MatMul(a, b) }"
    near_miss = "g (float[2,3,4] a, float[4] b) => (float[2,3] y) { y = MatMul(a, b) }"

    def fix(self, node: ir.Node, op: Builder, context: Context) -> Expr:
        stack = op.input(1)
        return (op.input(0).unsqueeze(0) @ stack).squeeze(stack.rank - 2)
