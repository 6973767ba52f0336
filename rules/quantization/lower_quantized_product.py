import onnx_ir as ir

from onnxfix.graph import Builder, Expr, attributes
from onnxfix.rewrite import Context

from .._lib.quantization.lowering import QuantizedLowering
from .._lib.quantization.products import conv, less_zero, matmul


class LowerQuantizedProduct(QuantizedLowering):
    """Compute MatMulInteger and ConvInteger exactly in float32.

    TensorRT has neither. Their operands fit TF32, and float32 adds integers exactly up to 2^24.
    Where the shapes and weights do not prove that a sum stays below that, it is taken in parts
    that are added in int32. Weights stay int8 in the file, but INT8's speed is lost. The sums
    overflow FP16, so these layers must stay FP32. A convolution is declined if one channel's
    kernel alone could pass 2^24, which takes more than 258 elements.
    """

    name = "lower-quantized-product"
    operators = ("MatMulInteger", "ConvInteger")
    example = """
        g (uint8[2,3] a) => (int32[2,2] y) <int8[3,2] b = {9, -7, 100, 3, -128, 5}, uint8 z = {1}> {
            y = MatMulInteger(a, b, z)
        }
    """

    def fix(self, node: ir.Node, op: Builder, context: Context) -> Expr:
        x, w = op.input(0), op.input(1)
        x_zero, w_zero = op.optional_input(2), op.optional_input(3)
        if node.op_type == "MatMulInteger":
            return matmul(less_zero(x, x_zero, 1), less_zero(w, w_zero))
        return conv(less_zero(x, x_zero), less_zero(w, w_zero, w.rank - 1), attributes(node))
