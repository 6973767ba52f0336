import onnx_ir as ir

from onnxfix.graph import Builder, Expr
from onnxfix.rewrite import Context, Lowering


class DropDefaultReduction(Lowering):
    """Remove reduction="none" from ScatterND.

    It is the default, but TensorRT 10 refuses any ScatterND on which the attribute is written.
    """

    name = "drop-default-reduction"
    limits = ("scatter-reduction-attribute",)
    example = """
        g (float[4] x, float[2] updates) => (float[4] y) <int64[2,1] indices = {0, 2}> {
            y = ScatterND<reduction="none">(x, indices, updates)
        }"""
    near_miss = example.replace('<reduction="none">', "")

    def fix(self, node: ir.Node, op: Builder, context: Context) -> list[Expr]:
        return op.again(reduction=None)
