import onnx_ir as ir

from onnxfix.graph import Builder, Expr
from onnxfix.rewrite import Context

from .._lib import UINT8
from .._lib.quantization.codes import Codes
from .._lib.quantization.dynamic import quantize_dynamically
from .._lib.quantization.lowering import QuantizedLowering


class LowerDynamicQuantize(QuantizedLowering):
    """Compute DynamicQuantizeLinear in float.

    onnxruntime's quantize_dynamic writes it before every product, and TensorRT has no such
    operator. The rewrite finds the same range and the same codes. It is slower than the model
    was before quantisation, so build the engine from that one if you have it.
    """

    name = "lower-dynamic-quantize"
    operators = ("DynamicQuantizeLinear",)
    example = """
        g (float[2,8] x) => (uint8[2,8] q, float s, uint8 z) { q, s, z = DynamicQuantizeLinear(x) }
    """

    def fix(self, node: ir.Node, op: Builder, context: Context) -> list[Expr]:
        codes, scale, zero = quantize_dynamically(op.input(0))
        return [Codes(codes).stored_as(UINT8), scale, Codes(zero).stored_as(UINT8)]
