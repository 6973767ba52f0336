import onnx_ir as ir

from onnxfix.graph import Builder, Expr, attribute
from onnxfix.graph.operators.windows import windows
from onnxfix.rewrite import Context, Lowering

from .._lib import folded, product
from .._lib.windows import Slider, count


class LowerConvRank(Lowering):
    """Fold a Conv's first spatial axis into its batch and channels.

    TensorRT convolves over at most three axes. The windows along the first are gathered, their
    positions join the batch and their elements the channels, which leaves one Conv with an axis
    fewer. The arithmetic is the same; the input is copied once for each tap on that axis.
    """

    name = "lower-conv-rank"
    operators = ("Conv",)
    limits = ("conv-rank",)
    example = """
        g (float[1,1,3,3,3,3] x) => (float[1,1,2,3,3,2] y) <float[1,1,2,1,1,2] w = {1, 2, 3, 4}> {
            y = Conv(x, w)
        }
    """
    near_miss = """
        g (float[1,1,3,3,3] x) => (float[1,1,2,3,2] y) <float[1,1,2,1,2] w = {1, 2, 3, 4}> {
            y = Conv(x, w)
        }
    """

    def fix(self, node: ir.Node, op: Builder, context: Context) -> Expr:
        x, w, (first, *rest) = op.input(0), op.input(1), windows(node)
        batch, channels, size, *sizes = x.sizes()
        steps = count(first, size)
        taps = Slider.over(x, first).read(x, 0).transpose([0, 2, 1, *range(3, x.rank + 1)])
        y = op.Conv(
            taps.reshape(product([batch, steps]), channels * first.kernel, *sizes),
            folded(w.reshape(0, -1, *(window.kernel for window in rest))),
            op.optional_input("B"),
            group=attribute(node, "group"),
            strides=[window.stride for window in rest],
            dilations=[window.dilation for window in rest],
            auto_pad=first.auto_pad if first.same else None,
            pads=None if first.same else [a.before for a in rest] + [a.after for a in rest],
        )
        return y.reshape(batch, steps, *y.sizes()[1:]).transpose([0, 2, 1, *range(3, x.rank)])
