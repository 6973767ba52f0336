import onnx_ir as ir

from onnxfix.graph import Builder, Expr
from onnxfix.rewrite import Context, Lowering

from .._lib import FLOAT


class LowerTrivialReduction(Lowering):
    """Replace a reduction over no axes with what it does to a single element.

    With `noop_with_empty_axes`, ReduceL1 is still Abs and ReduceSumSquare still squares, but
    TensorRT passes the input through unchanged, and 8.5 and 8.6 reduce every axis. It also
    refuses to reduce a scalar.
    """

    name = "lower-trivial-reduction"
    limits = ("reduce-nothing", "reduce-scalar")
    example = """
        <ir_version: 8, opset_import: ["" : 18]>
        g (float[3,4] x) => (float[3,4] y) { y = ReduceL1<noop_with_empty_axes=1>(x) }"""
    near_miss = example.replace("ReduceL1", "ReduceSum")

    def fix(self, node: ir.Node, op: Builder, context: Context) -> Expr:
        x = op.input(0)
        match node.op_type:
            case "ReduceL1" | "ReduceL2":
                return abs(x)
            case "ReduceSumSquare":
                return x * x
            case "ReduceLogSum":
                return op.Log(x if x.dtype.is_floating_point() else x.cast(FLOAT)).cast(x.dtype)
        return x
