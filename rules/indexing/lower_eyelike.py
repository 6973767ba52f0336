import onnx_ir as ir

from onnxfix.graph import Builder, Expr, attribute
from onnxfix.rewrite import Context, Lowering

from .._lib import iota


class LowerEyeLike(Lowering):
    """Build the EyeLike of a dynamic shape by comparing row and column numbers.

    TensorRT makes EyeLike a constant, so it needs both sizes when it parses the model.
    """

    name = "lower-eyelike"
    limits = ("eyelike-dynamic",)
    example = "g (float[N,N] x) => (float[N,N] y) { eye = EyeLike(x) y = Add(x, eye) }"
    near_miss = example.replace("N", "3")

    def fix(self, node: ir.Node, op: Builder, context: Context) -> Expr:
        x = op.input(0)
        rows, columns = iota(op, x.dim(0)).unsqueeze(1), iota(op, x.dim(1))
        dtype = ir.DataType(attribute(node, "dtype") or x.dtype)
        return op.Equal(rows + attribute(node, "k"), columns).cast(dtype)
