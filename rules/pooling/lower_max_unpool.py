import onnx_ir as ir

from onnxfix.graph import Builder, Expr, constant
from onnxfix.graph.operators.windows import windows
from onnxfix.rewrite import Context, Lowering

from .._lib import Size, in_float, product


class LowerMaxUnpool(Lowering):
    """Replace MaxUnpool with a scatter into zeros.

    TensorRT has no MaxUnpool. Its indices count through the whole flattened output, as
    ScatterElements's do. Where overlapping windows name one place twice with different values, the
    standard does not say which is kept, and an engine may differ from onnxruntime.
    """

    name = "lower-max-unpool"
    operators = ("MaxUnpool",)
    example = """
        g (float[N,2,4,4] x) => (float[N,2,4,4] y) {
            pooled, indices = MaxPool<kernel_shape=[2,2], strides=[2,2]>(x)
            y = MaxUnpool<kernel_shape=[2,2], strides=[2,2]>(pooled, indices)
        }
    """

    def fix(self, node: ir.Node, op: Builder, context: Context) -> Expr:
        x, sizes = op.input(0), _output_sizes(node, op)
        values = in_float(x).reshape(-1)
        zeros = op.Expand(op.constant(0, values.dtype), op.vector(product(sizes)))
        flat = op.ScatterElements(zeros, op.input(1).reshape(-1), values)
        return flat.reshape(*sizes).cast(x.dtype)


def _output_sizes(node: ir.Node, op: Builder) -> list[Size]:
    x, shape = op.input(0), op.optional_input("output_shape")
    if shape is None:
        return x.sizes()[:2] + [
            (x.dim(w.axis) - 1) * w.stride + (w.kernel - w.before - w.after) for w in windows(node)
        ]
    if (known := constant(shape.value)) is not None:
        return known.tolist()
    return x.sizes()[:2] + [op.Gather(shape, [axis]) for axis in range(2, x.rank)]
