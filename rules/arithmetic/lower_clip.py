import onnx_ir as ir

from onnxfix.graph import Builder, Expr, parameter
from onnxfix.rewrite import Context, Lowering


class LowerClip(Lowering):
    """Make a Clip whose min is above its max give the max, as ONNX says.

    TensorRT builds such a node without a word and returns other values. Lowering the min to the
    max leaves no doubt. Bounds that are only known at run time are computed correctly.
    """

    name = "lower-clip"
    limits = ("clip-crossed-bounds",)
    example = """
        g (float[6] x) => (float[6] y) <float a = {2}, float b = {1}> {
            c = Clip(x, a, b)
            y = Mul(c, x)
        }
    """
    near_miss = example.replace("x, a, b", "x, b, a")

    def fix(self, node: ir.Node, op: Builder, context: Context) -> Expr:
        high = parameter(node, "max")
        return op.Clip(op.input(0), high, high)
