import onnx_ir as ir

from onnxfix.graph import Builder, Expr
from onnxfix.rewrite import Context, Lowering


class LowerVectorSoftmax(Lowering):
    """Give the Softmax, ArgMax or ArgMin of a vector a second axis.

    TensorRT needs at least two dimensions for Softmax, and up to 10 for the other two.
    """

    name = "lower-vector-softmax"
    limits = ("softmax-vector", "search-vector")
    example = "g (float[8] x) => (float[8] y) { y = Softmax(x) }"
    near_miss = "g (float[1,8] x) => (float[1,8] y) { y = Softmax(x) }"

    def fix(self, node: ir.Node, op: Builder, context: Context) -> Expr:
        return op.again(op.input(0).unsqueeze(0), axis=1)[0].squeeze(0)
