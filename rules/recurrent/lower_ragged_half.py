import onnx_ir as ir

from onnxfix.graph import Builder
from onnxfix.rewrite import Context, Lowering, Replacement

from .._lib import folded, in_float


class LowerRaggedHalf(Lowering):
    """Run a half-precision recurrent layer in FP32 when it has sequence_lens.

    The parser masks finished sequences with an FP32 zero, which a strongly typed network refuses
    beside FP16 or BF16 data. The layer loses the speed of half precision.
    """

    name = "lower-ragged-half"
    limits = ("recurrent-ragged-half",)
    example = """
        g (float16[5,2,3] x, float16[1,1,3] w, float16[1,1,1] r) => (float16[5,1,2,1] y)
        <int32[2] lengths = {5, 3}> {
            y = RNN<hidden_size=1>(x, w, r, , lengths)
        }
    """
    near_miss = example.replace("float16", "float")

    def fix(self, node: ir.Node, op: Builder, context: Context) -> Replacement:
        dtype = op.input(0).dtype
        inputs = [folded(in_float(op(v))) if v and v.dtype == dtype else v for v in node.inputs]
        return [result.cast(dtype) for result in op.again(*inputs)]
