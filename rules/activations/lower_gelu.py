import math

import onnx_ir as ir

from onnxfix.graph import Builder, Expr, attribute
from onnxfix.rewrite import Context, Lowering


class LowerGelu(Lowering):
    """Spell out Gelu for TensorRT 8.5 and 8.6.

    They have no Gelu operator. The replacement is its definition with Erf, or with Tanh where the
    node asks for that approximation.
    """

    name = "lower-gelu"
    operators = ("Gelu",)
    example = """
        <ir_version: 9, opset_import: ["" : 20]>
        g (float[N,8] x) => (float[N,8] y) { y = Gelu(x) }
    """

    def fix(self, node: ir.Node, op: Builder, context: Context) -> Expr:
        x = op.input(0)
        if attribute(node, "approximate") == "tanh":
            return 0.5 * x * (1 + op.Tanh(math.sqrt(2 / math.pi) * x * (1 + 0.044715 * x * x)))
        return 0.5 * x * (1 + op.Erf(x / math.sqrt(2)))
