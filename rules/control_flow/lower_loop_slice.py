from dataclasses import dataclass

import onnx_ir as ir

from onnxfix.graph import Builder, named_input, scalar
from onnxfix.graph import dimensions as size
from onnxfix.graph.analysis.contents import contents
from onnxfix.graph.operators.loops import Loop
from onnxfix.rewrite import Context, Lowering


@dataclass(frozen=True)
class _Window:
    node: ir.Node
    axis: int
    length: int


class LowerLoopSlice(Lowering):
    """Replace a window such as `x[i:i + 1]` in a Loop with a Gather.

    TensorRT takes a Slice whose bounds depend on the iteration for a shape that changes, and
    fails with an internal error. The rule applies when the window has a fixed length and the trip
    limit proves that it stays inside the tensor.
    """

    name = "lower-loop-slice"
    limits = ("loop-varying-shape",)
    example = """
        g (float[5] x) => (float[5,1] y)
        <int64 trips = {5}, bool go = {1}, int64[1] zero = {0}, int64[1] one = {1}> {
            y = Loop(trips, go) <body = b (int64 i, bool going) => (bool again, float[1] row) {
                again = Identity(going)
                start = Unsqueeze(i, zero)
                end = Add(start, one)
                row = Slice(x, start, end)
            }>
        }
    """
    near_miss = """
        g (float[5] x) => (float[5] y) <int64 trips = {5}, bool go = {1}> {
            y = Loop(trips, go) <body = b (int64 i, bool going) => (bool again, float row) {
                again = Identity(going)
                row = Gather(x, i)
            }>
        }
    """

    def detect(self, node: ir.Node, context: Context) -> str | None:
        message = super().detect(node, context)
        return message if message and _windows(Loop(node)) else None

    def fix(self, node: ir.Node, op: Builder, context: Context) -> None:
        for window in _windows(Loop(node)):
            inner = Builder(context.model, window.node)
            indices = inner.input("starts") + list(range(window.length))
            picked = inner.Gather(inner.input("data"), indices, axis=window.axis)
            window.node.outputs[0].shape = None  # the Gather's is better known
            inner.replace({window.node.outputs[0]: picked})


def _windows(loop: Loop) -> list[_Window]:
    slices = (node for node in loop.varying_shapes() if node.op_type == "Slice")
    return [window for node in slices if (window := _window(node, loop)) is not None]


def _window(node: ir.Node, loop: Loop) -> _Window | None:
    iteration, sizes = _item(loop.body.inputs[0]), size.sizes_of(node.inputs[0])
    axes, steps = named_input(node, "axes"), named_input(node, "steps")
    axis, step = 0 if axes is None else scalar(axes), 1 if steps is None else scalar(steps)
    if not isinstance(iteration, size.Symbolic) or sizes is None or axis is None or step != 1:
        return None
    start, end = (_item(named_input(node, name)) for name in ("starts", "ends"))
    length, line = size.subtract(end, start), size.linear_in(start, iteration)
    if not isinstance(length, int) or length < 1 or line is None or min(line) < 0:
        return None
    slope, offset = line
    trips = _item(loop.limit) if loop.trips() is None else loop.trips()
    last_end = size.add(size.multiply(size.subtract(trips, 1), slope), offset + length)
    return _Window(node, axis, length) if size.is_at_least(sizes[axis], last_end) else None


def _item(value: ir.Value | None) -> size.Dimension:
    found = contents(value)
    return found.item() if found is not None and found.size == 1 else None
