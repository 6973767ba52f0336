import onnx_ir as ir

from onnxfix.graph import Builder, Expr, attribute
from onnxfix.graph.operators.windows import Window
from onnxfix.rewrite import Context, Lowering

from .._lib import in_float
from .._lib.windows import Slider


class LowerLrn(Lowering):
    """Spell out an LRN whose window, exponent or rank TensorRT's layer does not take.

    The layer wants an odd window of at most 15 channels, a beta of at least 0.01 and images with
    two axes or more. The squares are summed in FP32.
    """

    name = "lower-lrn"
    limits = ("lrn-settings",)
    example = "g (float[N,20,3,3] x) => (float[N,20,3,3] y) { y = LRN<size=17, alpha=0.5>(x) }"
    near_miss = example.replace("17", "5")

    def fix(self, node: ir.Node, op: Builder, context: Context) -> Expr:
        x, size = in_float(op.input(0)), attribute(node, "size")
        alpha, beta, bias = (attribute(node, name) for name in ("alpha", "beta", "bias"))
        window = Window(axis=1, kernel=size, before=(size - 1) // 2, after=size // 2)
        squares = Slider.over(x, window).total(x * x)
        return (x / (bias + alpha / size * squares) ** beta).cast(op.input(0).dtype)
