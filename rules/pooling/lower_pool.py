import numpy as np
import onnx_ir as ir

from onnxfix.graph import Builder, Expr, attribute, is_used
from onnxfix.graph.operators.windows import windows
from onnxfix.rewrite import Context, Lowering, Replacement

from .._lib import INT64, along, folded, in_float, iota, product
from .._lib.windows import Slider

_NOWHERE = np.iinfo(np.int32).max


class LowerPool(Lowering):
    """Pool with gathers and reductions, one axis at a time.

    TensorRT's pooling has no dilation, no indices, no LpPool beyond p = 1 and 2, at most three
    spatial axes and under 100,000 elements in a window. The replacement reads each window along
    each axis in turn, so its work grows with the sum of the kernel's sides. Of equal maxima, the
    indices name the first, as onnxruntime's do. Sums are taken in FP32.
    """

    name = "lower-pool"
    limits = ("pool-dilation", "pool-indices", "pool-power", "pool-rank", "pool-window")
    example = """
        g (float[N,2,7,7] x) => (float[N,2,5,5] y) {
            y = MaxPool<kernel_shape=[2,2], dilations=[2,2]>(x)
        }
    """
    near_miss = "g (float[N,2,7] x) => (float[N,2,6] y) { y = MaxPool<kernel_shape=[2]>(x) }"

    def fix(self, node: ir.Node, op: Builder, context: Context) -> Replacement:
        x, with_indices = op.input(0), any(map(is_used, node.outputs[1:]))
        if len(node.outputs) > 1 and not with_indices:
            settings = {name: attribute(node, name) for name in node.attributes}
            return [op.MaxPool(x, **settings | {"storage_order": None})]
        # The last axis goes first, so that of equal maxima the first in memory wins.
        sliders = [Slider.over(x, window) for window in reversed(windows(node))]
        y = in_float(x)
        if with_indices:
            y, places = _maxima_and_places(y, sliders)
            return [y.cast(x.dtype), _indices(x, places, attribute(node, "storage_order"))]
        return _pooled(node, y, sliders).cast(x.dtype)


def _pooled(node: ir.Node, x: Expr, sliders: list[Slider]) -> Expr:
    power = attribute(node, "p")
    x = abs(x) ** power if power else x
    for slider in sliders:
        if node.op_type == "MaxPool":
            x = slider.reduce("ReduceMax", slider.read(x, float(x.dtype.min)))
        else:
            x = slider.total(x)
        if node.op_type == "AveragePool":
            divisor = slider.population(x.op, attribute(node, "count_include_pad"), x.dtype)
            x = x / folded(along(x.op.Max(divisor, 1), slider.window.axis, x.rank))
    return x ** (1 / power) if power else x


def _maxima_and_places(x: Expr, sliders: list[Slider]) -> tuple[Expr, Expr]:
    """The maxima, and their positions within the channel. ArgMax might break ties otherwise."""
    op, sizes = x.op, x.sizes()[2:]
    places = iota(op, product(sizes)).cast(ir.DataType.INT32).reshape(1, 1, *sizes)
    for slider in sliders:
        elements = slider.read(x, -np.inf)
        x = slider.reduce("ReduceMax", elements)
        beaten = elements < x.unsqueeze(slider.window.axis + 1)
        candidates = op.Where(beaten, _NOWHERE, slider.read(places, _NOWHERE))
        places = slider.reduce("ReduceMin", candidates)
    return x, places.cast(INT64)


def _indices(x: Expr, places: Expr, column_major: bool) -> Expr:
    batch, channels, *sizes = x.sizes()
    if column_major:
        rest, places = places, places * 0
        for size in reversed(sizes):
            above = rest / size
            places, rest = places * size + (rest - above * size), above
    planes = iota(x.op, product([batch, channels])).reshape(batch, channels, *[1] * len(sizes))
    return planes * product(sizes) + places
