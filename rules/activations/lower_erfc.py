import onnx_ir as ir

from onnxfix.graph import Builder, Expr
from onnxfix.rewrite import Context, Lowering


class LowerErfc(Lowering):
    """Replace tf2onnx's Erfc with 1 - Erf.

    tf2onnx writes Keras's exact GELU with Erfc, which is not an ONNX operator: neither TensorRT
    nor onnxruntime loads the model. The two forms agree to within float32's rounding of 1, so
    values of Erfc below 1e-7 become 0, as they do in every other exporter's GELU.
    """

    name = "lower-erfc"
    operators = ("Erfc",)
    example = "g (float[2,8] x) => (float[2,8] y) { y = Erfc(x) }"

    def fix(self, node: ir.Node, op: Builder, context: Context) -> Expr:
        return 1 - op.Erf(op.input(0))
