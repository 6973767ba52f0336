import onnx_ir as ir

from onnxfix.graph import Builder, Expr
from onnxfix.rewrite import Context, Lowering

from ._moments import rms_normalized


class LowerRmsNorm(Lowering):
    """Spell out RMSNormalization for releases before TensorRT 10.15.

    They have no such layer. The mean square is taken in FP32, also in an FP16 graph.
    """

    name = "lower-rms-norm"
    operators = ("RMSNormalization",)
    example = """
        <ir_version: 11, opset_import: ["" : 23]>
        g (float[N,4] x) => (float[N,4] y) <float[4] scale = {1, 2, 0.5, -1}> {
            y = RMSNormalization(x, scale)
        }
    """

    def fix(self, node: ir.Node, op: Builder, context: Context) -> Expr:
        return rms_normalized(node, op)
