import numpy as np
import onnx_ir as ir

from onnxfix.graph import Builder, Expr
from onnxfix.graph.operators.windows import windows
from onnxfix.rewrite import Context, Declined, Lowering

from .._lib import along, folded

MAX_GROWTH = 64


class LowerDilatedConvTranspose(Lowering):
    """Write the dilation of a strided ConvTranspose into its kernel, as zeros.

    TensorRT-RTX's builder fails on a ConvTranspose with both strides and dilations. The larger
    kernel costs more in proportion, and one over 64 times as large is declined. Its zeros carry a
    NaN or an infinity in the input to the pixels between the taps as well.
    """

    name = "lower-dilated-conv-transpose"
    limits = ("conv-transpose-dilation",)
    example = """
        g (float[N,1,3,3] x) => (float[N,1,7,7] y) <float[1,1,2,2] w = {1, 2, 3, 4}> {
            y = ConvTranspose<strides=[2,2], dilations=[2,2]>(x, w)
        }
    """
    near_miss = example.replace("strides=[2,2], ", "").replace("7,7", "5,5")

    def fix(self, node: ir.Node, op: Builder, context: Context) -> Expr:
        w, axes = op.input(1), windows(node)
        if np.prod([window.span / window.kernel for window in axes]) > MAX_GROWTH:
            raise Declined("its dilated kernel would be over 64 times as large")
        context.assume("its input is finite")
        for window in (window for window in axes if window.dilation > 1):
            element, gap = np.divmod(np.arange(window.span), window.dilation)
            is_tap = along(op.constant(gap == 0), window.axis, w.rank)
            w = op.Where(is_tap, op.Gather(w, element, axis=window.axis), 0)
        return op.again(op.input(0), folded(w), dilations=None, kernel_shape=None)[0]
