import onnx_ir as ir

from onnxfix.graph import Builder, Expr, dims
from onnxfix.graph.editing.copying import Copier
from onnxfix.graph.operators.branches import result_pairs, sizes_differ
from onnxfix.rewrite import Context, Declined, Lowering

from ._branches import rebuilt_if


class PadIfBranches(Lowering):
    """Pad the results of an If's branches to one shape, and cut the padding off afterwards.

    Before 10.1, both branches must return the same shape. The condition picks the lengths to
    cut to. Only axes that are static in both branches can be padded.
    """

    name = "pad-if-branches"
    limits = ("if-sizes",)
    example = """
        g (float[2] a, float[4] b, bool flag) => (float[N] y) {
            y = If(flag) <
                then_branch = first () => (float[2] p) { p = Abs(a) },
                else_branch = second () => (float[4] q) { q = Neg(b) }>
        }
    """
    near_miss = """
        g (float[4] a, float[4] b, bool flag) => (float[4] y) {
            y = If(flag) <
                then_branch = first () => (float[4] p) { p = Abs(a) },
                else_branch = second () => (float[4] q) { q = Neg(b) }>
        }
    """

    def fix(self, node: ir.Node, op: Builder, context: Context) -> list[Expr]:
        uneven = [_uneven_axes(*pair) for pair in result_pairs(node)]

        def padded(branch: ir.Graph) -> list[Expr]:
            return list(map(_padded, Copier(op).graph(branch, []), uneven))

        results = rebuilt_if(op, len(node.outputs), padded)
        for position, axes in enumerate(uneven):
            for axis, sizes in axes.items():
                results[position] = results[position].slice(axis, 0, _chosen(op.input(0), *sizes))
        return results


def _uneven_axes(first: ir.Value, second: ir.Value) -> dict[int, tuple[int, int]]:
    if not sizes_differ(first, second):
        return {}
    pairs = enumerate(zip(dims(first) or (), dims(second) or (), strict=True))
    return {axis: (a, b) for axis, (a, b) in pairs if a is not None and b is not None and a != b}


def _padded(result: Expr, axes: dict[int, tuple[int, int]]) -> Expr:
    missing = {axis: max(sizes) - result.static_dim(axis) for axis, sizes in axes.items()}
    if not any(missing.values()):
        return result
    ends = [missing.get(axis, 0) for axis in range(result.rank)]
    return result.op.Pad(result, [0] * len(ends) + ends)


def _chosen(condition: Expr, if_true: int, if_false: int) -> Expr:
    """The TopK changes nothing, and stops TensorRT from making a shape tensor of the condition."""
    op = condition.op
    if max(if_true, if_false) > 1 << 24:
        raise Declined("a length is beyond 2^24")
    sizes = (op.constant([size], ir.DataType.FLOAT) for size in (if_true, if_false))
    return op.call("TopK", op.Where(condition.reshape(1), *sizes), [1], outputs=2)[0]
