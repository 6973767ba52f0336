import onnx_ir as ir

from onnxfix.graph import Builder, Expr
from onnxfix.graph.operators.branches import partly_shared_axes, result_pairs
from onnxfix.rewrite import Context, Lowering, Stage


class UnshareIfSizes(Lowering):
    """Hide from TensorRT that the branches of an If return the same dynamic size.

    TensorRT-RTX fails on a result that has one dynamic size in both branches and differs on another
    axis, as the cache of a merged decoder does with a dynamic batch. One branch gets a Slice that
    keeps everything, to a length that TensorRT cannot simplify. Only the chosen branch still runs.
    """

    name = "unshare-if-sizes"
    stage = Stage.FALLBACK  # other rules may need to know that the sizes are equal
    limits = ("if-shared-size",)
    example = """
        g (float[N,3] x, bool flag) => (float[N,K] y) {
            y = If(flag) <
                then_branch = a () => (float[N,6] p) { p = Concat<axis = 1>(x, x) },
                else_branch = b () => (float[N,3] q) { q = Neg(x) }>
        }
    """
    near_miss = example.replace("N,", "2,")

    def fix(self, node: ir.Node, op: Builder, context: Context) -> dict[ir.Value, Expr]:
        hidden: dict[ir.Value, Expr] = {}
        for first, second in result_pairs(node):
            for axis in partly_shared_axes(first, second):
                size = op(second).dim(axis)
                assert isinstance(size, Expr)
                halves = size / 2 + (size + 1) / 2
                hidden[second] = hidden.get(second, op(second)).slice(axis, 0, halves)
        return hidden
