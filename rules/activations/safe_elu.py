import onnx_ir as ir

from onnxfix.graph import Builder, Expr, attribute
from onnxfix.rewrite import Context, NodeRule


class SafeElu(NodeRule):
    """Compute Elu, Selu and Celu without cancellation near zero.

    TensorRT evaluates their negative side as exp(x) - 1. In FP16, exp(x) rounds to 1 or its
    neighbours for small x, so the difference keeps no digits. The rewrite uses exp(n) - 1 = 2t / (1
    - t) with t = tanh(n / 2) and n = min(x, 0), which cancels nothing and cannot overflow for large
    x. The layer takes up to a tenth longer.
    """

    name = "safe-elu"
    operators = ("Elu", "Selu", "Celu")
    example = "g (float[2,8] x) => (float[2,8] y) { y = Elu<alpha=0.5>(x) }"
    near_miss = "g (float[2,8] x) => (float[2,8] y) { y = LeakyRelu(x) }"

    def detect(self, node: ir.Node, context: Context) -> str | None:
        return f"{node.op_type} loses small negative inputs in FP16"

    def fix(self, node: ir.Node, op: Builder, context: Context) -> Expr:
        x, alpha = op.input(0), attribute(node, "alpha")
        n = op.Min(x, 0)
        if node.op_type == "Celu" and alpha != 1:
            n = n / alpha
        t = op.Tanh(n * 0.5)
        # Celu's negative alpha makes n positive, and there 1 - t would cancel. The form for it
        # holds for every n, but costs an Exp.
        grows = node.op_type == "Celu" and alpha < 0
        negative_side = t * (op.Exp(n) + 1) if grows else (t + t) / (1 - t)
        y = op.Relu(x) + (negative_side if alpha == 1 else alpha * negative_side)
        return attribute(node, "gamma") * y if node.op_type == "Selu" else y
