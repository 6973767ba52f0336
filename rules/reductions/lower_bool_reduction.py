import onnx_ir as ir

from onnxfix.graph import Builder, Expr
from onnxfix.rewrite import Context, Lowering

from .._lib import INT32


class LowerBoolReduction(Lowering):
    """Compute ReduceMax and ReduceMin of bool in int32.

    From opset 20 this is how exporters write `any` and `all`. TensorRT reduces only numbers.
    """

    name = "lower-bool-reduction"
    limits = ("reduce-bool",)
    example = """
        <ir_version: 9, opset_import: ["" : 20]>
        g (bool[8,2] x) => (bool[8,1] y) <int64[1] axes = {1}> { y = ReduceMax(x, axes) }"""
    near_miss = example.replace("bool", "int32")

    def fix(self, node: ir.Node, op: Builder, context: Context) -> Expr:
        # An empty set reduces to the lowest or highest integer, which a Cast would make true.
        return op.again(op.input(0).cast(INT32))[0] > 0
