import onnx_ir as ir

from onnxfix.graph import Builder, Expr, attribute
from onnxfix.rewrite import Context, Lowering

from .._lib import along, iota


class LowerReverseSequence(Lowering):
    """Write ReverseSequence as a GatherElements.

    TensorRT 8.5 slices each item of the batch on its own. So it needs a static batch, and wants
    the values of the lengths when the engine is built.
    """

    name = "lower-reverse-sequence"
    limits = ("reverse-sequence-lengths",)
    example = """
        g (float[4,N,3] x, int64[N] lengths) => (float[4,N,3] y) { y = ReverseSequence(x, lengths) }
    """
    near_miss = """
        g (float[4,2] x) => (float[4,2] y) <int64[2] lengths = {4, 3}> {
            y = ReverseSequence(x, lengths)
        }
    """

    def fix(self, node: ir.Node, op: Builder, context: Context) -> Expr:
        x, time = op.input(0), attribute(node, "time_axis")
        steps = along(iota(op, x.dim(time)), time, x.rank)
        lengths = along(op.input(1), attribute(node, "batch_axis"), x.rank)
        source = op.Where(steps < lengths, lengths - 1 - steps, steps)
        return op.GatherElements(x, op.Expand(source, op.Shape(x)), axis=time)
