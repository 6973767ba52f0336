import onnx_ir as ir

from onnxfix.graph import Builder, Expr
from onnxfix.rewrite import Context, Lowering


class LowerGlobalLpPool(Lowering):
    """Put an Abs before a GlobalLpPool with an odd p.

    The parser sums x^p where the standard sums |x|^p, so negative inputs cancel positive ones.
    """

    name = "lower-global-lp-pool"
    limits = ("global-pool-sign",)
    example = "g (float[1,2,4,4] x) => (float[1,2,1,1] y) { y = GlobalLpPool<p=1>(x) }"
    near_miss = example.replace("p=1", "p=2")

    def fix(self, node: ir.Node, op: Builder, context: Context) -> list[Expr]:
        return op.again(abs(op.input(0)))
