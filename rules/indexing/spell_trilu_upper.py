import onnx_ir as ir

from onnxfix.graph import Builder
from onnxfix.rewrite import Context, Lowering


class SpellTriluUpper(Lowering):
    """Write out upper=1 on a Trilu that leaves it to the default.

    The standard's default is the upper triangle and the parser's is the lower, so the engine builds
    and keeps the wrong half.
    """

    name = "spell-trilu-upper"
    limits = ("trilu-default",)
    example = "g (float[4,5] x) => (float[4,5] y) { y = Trilu(x) }"
    near_miss = example.replace("Trilu", "Trilu<upper=0>")

    def fix(self, node: ir.Node, op: Builder, context: Context) -> None:
        node.attributes["upper"] = ir.AttrInt64("upper", 1)
