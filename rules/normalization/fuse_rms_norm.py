import onnx_ir as ir

from onnxfix.graph import Builder
from onnxfix.rewrite import Context, NodeRule, Replacement, Stage

from ._algebra import find_norm
from ._fuse import faces_weak_typing, fused, is_better_left


class FuseRmsNorm(NodeRule):
    """Fuse a decomposed RMSNorm into RMSNormalization.

    Both torch exporters leave RMSNorm spelled out, and its square overflows FP16 from 256 up. In a
    strongly typed build the operator keeps its statistics in FP32. It needs opset 23 and TensorRT
    11 or RTX, or 10.15 with --precision; otherwise scale-norm and fp32-statistics protect the norm.
    """

    name = "fuse-rms-norm"
    stage = Stage.FUSE
    severity = "warning"
    operators = ("Sqrt", "Pow")
    example = """
        g (float[N,4] x) => (float[N,4] y)
        <float epsilon = {1e-6}, float[4] scale = {1, 2, 0.5, -1}> {
            square = Mul(x, x)
            power = ReduceMean<axes=[-1]>(square)
            padded = Add(power, epsilon)
            rms = Sqrt(padded)
            normal = Div(x, rms)
            y = Mul(normal, scale)
        }
    """
    near_miss = example.replace("Div(x, rms)", "Div(square, rms)")

    def detect(self, node: ir.Node, context: Context) -> str | None:
        helps = context.target.should_use("RMSNormalization") and not faces_weak_typing(context)
        norm = find_norm(node) if helps else None
        if norm is None or norm.centred or is_better_left(norm, context):
            return None
        return "a decomposed RMSNorm overflows in FP16"

    def fix(self, node: ir.Node, op: Builder, context: Context) -> Replacement:
        norm = find_norm(node)
        assert norm is not None
        return {norm.result: fused(norm, op, context)}
