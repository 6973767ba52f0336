import onnx_ir as ir

from onnxfix.graph import Builder, Expr, attributes
from onnxfix.rewrite import Context, Lowering
from onnxfix.targets.limit import MISSING_OPERATOR


class LowerCastLike(Lowering):
    """Replace CastLike with a Cast to the type that it would choose.

    TensorRT 8 has no CastLike. In later releases it is replaced only where it touches a type
    that has to be carried in another.
    """

    name = "lower-cast-like"
    operators = ("CastLike",)
    limits = (MISSING_OPERATOR, "element-type")
    example = "g (float[6] x, int32[6] k) => (float[6] y) { t = CastLike(k, x) y = Add(x, t) }"

    def fix(self, node: ir.Node, op: Builder, context: Context) -> Expr:
        return op.Cast(op.input(0), to=op.input(1).dtype, **attributes(node))
