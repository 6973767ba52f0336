import onnx_ir as ir

from onnxfix.graph import Builder, Expr
from onnxfix.rewrite import Context

from .._lib.quantization.lowering import QuantizedLowering


class LowerInt8Conv(QuantizedLowering):
    """Keep a convolution between Q/DQ pairs in float, for a TensorRT that has none in INT8.

    TensorRT-RTX 1.4 fuses the pairs into the convolution and then fails to compile it. A Max that
    changes nothing, after the weight, keeps the convolution in float while the weight stays
    int8. `--target rtx` includes 1.4: pass `--target rtx-1.7` to keep INT8's speed.
    """

    name = "lower-int8-conv"
    limits = ("int8-convolution",)
    example = """
        g (float[1,1,4,4] x) => (float[1,2,3,3] y)
        <float s = {0.02}, int8 z = {0}, int8[2,1,2,2] w = {75, 54, -68, 57, 39, 51, 42, 19}> {
            q = QuantizeLinear(x, s, z)
            d = DequantizeLinear(q, s, z)
            f = DequantizeLinear(w, s, z)
            y = Conv(d, f)
        }
    """
    near_miss = example.replace("Conv(d, f)", "Conv(x, f)")

    def fix(self, node: ir.Node, op: Builder, context: Context) -> list[Expr]:
        weight = op.input(1)
        return op.again(op.input(0), op.Max(weight, weight.dtype.min))
