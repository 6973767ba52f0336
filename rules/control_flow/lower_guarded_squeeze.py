import onnx_ir as ir

from onnxfix.graph import Builder, Expr, parameter
from onnxfix.graph.operators.branches import unsafe_squeezes
from onnxfix.rewrite import Context, Lowering


class LowerGuardedSqueeze(Lowering):
    """Inside an If that tests a size, replace Squeeze with a Gather of the first element.

    TensorRT checks the shapes of both branches against the optimisation profile, so it refuses to
    squeeze an axis that is 1 only when the branch runs. The Gather is valid for any size.
    """

    name = "lower-guarded-squeeze"
    limits = ("if-squeeze",)
    example = """
        g (float[4,N] x) => (float[4] y) <int64[1] one = {1}> {
            shape = Shape(x)
            size = Gather(shape, one)
            is_one = Equal(size, one)
            y = If(is_one) <
                then_branch = a () => (float[4] p) { p = Squeeze(x, one) },
                else_branch = b () => (float[4] q) { q = ReduceSum<keepdims = 0>(x, one) }>
        }
    """
    near_miss = """
        g (float[4,1] x, bool flag) => (float[4] y) <int64[1] one = {1}> {
            y = If(flag) <
                then_branch = a () => (float[4] p) { p = Squeeze(x, one) },
                else_branch = b () => (float[4] q) { q = ReduceSum<keepdims = 0>(x, one) }>
        }
    """

    def fix(self, node: ir.Node, op: Builder, context: Context) -> dict[ir.Value, Expr]:
        *others, last = unsafe_squeezes(node)
        for squeeze in others:  # each replacement goes where its Squeeze is
            inner = Builder(context.model, node)
            inner.replace(_gathered(squeeze, inner))
        return _gathered(last, op)


def _gathered(squeeze: ir.Node, op: Builder) -> dict[ir.Value, Expr]:
    data = op(squeeze.inputs[0])
    for axis in sorted((axis % data.rank for axis in parameter(squeeze, "axes")), reverse=True):
        data = op.Gather(data, 0, axis=axis)
    return {squeeze.outputs[0]: data}
