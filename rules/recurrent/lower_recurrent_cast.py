import onnx_ir as ir

from onnxfix.graph import Builder
from onnxfix.rewrite import Context, Lowering, Replacement

from .._lib import iota


class LowerRecurrentCast(Lowering):
    """Copy the input of a recurrent layer that comes straight from a Cast of FP16 to FP32.

    TensorRT-RTX's builder fails on that pair with a shape error, so it hits any FP16 model that
    keeps its LSTM in FP32. A Gather of every time step, in order, keeps the two apart.
    """

    name = "lower-recurrent-cast"
    limits = ("recurrent-after-cast",)
    example = """
        g (float16[5,N,2] x) => (float[5,1,N,1] y)
        <float[1,1,2] w = {0.5, -1}, float[1,1,1] r = {0.4}> {
            wide = Cast<to=1>(x)
            y = RNN<hidden_size=1>(wide, w, r)
        }
    """
    near_miss = example.replace("float16", "int32")

    def fix(self, node: ir.Node, op: Builder, context: Context) -> Replacement:
        x = op.input(0)
        return op.again(op.Gather(x, iota(op, x.dim(0))))
