import onnx_ir as ir

from onnxfix.graph import Builder, Expr, attribute
from onnxfix.rewrite import Context, Lowering

from .._lib import in_float


class LowerIsInf(Lowering):
    """Replace IsInf with a test that halving changes nothing.

    TensorRT 8.5 has no IsInf. An engine that runs in FP16 changes both infinite and large
    constants, so the test uses neither.
    """

    name = "lower-is-inf"
    operators = ("IsInf",)
    example = "g (float[6] x) => (bool[6] y) { r = Floor(x) q = Reciprocal(r) y = IsInf(q) }"

    def fix(self, node: ir.Node, op: Builder, context: Context) -> Expr:
        x = in_float(op.input(0))
        positive, negative = attribute(node, "detect_positive"), attribute(node, "detect_negative")
        if not positive and not negative:
            return x > x
        size = abs(x) if positive and negative else x if positive else -x
        return (size > 1) & op.Equal(size * 0.5, size)
