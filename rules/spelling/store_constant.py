import onnx_ir as ir

from onnxfix.graph import Builder, Expr
from onnxfix.rewrite import Context, Lowering


class StoreConstant(Lowering):
    """Store a Constant's value_int or value_ints as a tensor.

    TensorRT 8.5 and 8.6 read these attributes as floats, and so find 0 or nothing. The engine may
    build all the same.
    """

    name = "store-constant"
    limits = ("constant-integers",)
    example = (
        "g (float[4,3] x) => (float[3] y) { row = Constant<value_int=2>() y = Gather(x, row) }"
    )
    near_miss = example.replace("value_int=2", "value = int64 {2}")

    def fix(self, node: ir.Node, op: Builder, context: Context) -> Expr:
        return op.constant(op(node.outputs[0]).numpy())
