import onnx_ir as ir

from onnxfix.errors import Declined
from onnxfix.graph import Builder, Expr, attribute
from onnxfix.rewrite import Context, Lowering

from .._lib import INT32, INT64, iota, true_positions, widened
from .._lib.sorting import Precedes, by_value, less, sorted_order


class LowerUnique(Lowering):
    """Compute Unique by sorting and keeping the first of each run of equal items.

    No TensorRT has Unique. All four outputs are computed, sorted or not, with or without an axis.
    Up to 1024 elements are sorted by comparing all pairs. Longer and dynamic inputs are sorted in
    a Loop of about log2(n)^2 / 2 passes, so there is no size limit. NaNs count as one value, last.
    """

    name = "lower-unique"
    operators = ("Unique",)
    example = """
        g (int64[6] x) => (int64[K] y, int64[K] first, int64[6] inverse, int64[K] counts) {
            y, first, inverse, counts = Unique(x)
        }"""

    def fix(self, node: ir.Node, op: Builder, context: Context) -> list[Expr]:
        x, axis = op.input(0), attribute(node, "axis")
        if x.dtype == ir.DataType.STRING:
            raise Declined("TensorRT has no strings")
        if axis is None:
            x, axis = x.reshape(-1), 0
        axis %= x.rank
        size = x.dim(axis)
        precedes, width = _ordering(widened(x), axis)
        order = sorted_order(op, size, precedes, width)

        slots = iota(op, size)
        previous = op.Gather(order, op.Max(slots - 1, 0))
        starts_run = op.Equal(slots, 0) | precedes(previous, order)
        starts = true_positions(starts_run)
        first = op.Gather(order, starts)
        counts = op.Concat(starts, op.vector(size), axis=0).slice(0, 1, None) - starts
        inverse = op.ScatterElements(slots, order, _numbered(starts_run))

        if not attribute(node, "sorted"):
            first_of_each = op.Gather(first, inverse)
            is_first = op.Equal(first_of_each, slots)
            first = true_positions(is_first)
            counts = op.Gather(counts, op.Gather(inverse, first))
            inverse = op.Gather(_numbered(is_first), first_of_each)
        return [op.Gather(x, first, axis=axis), first, inverse, counts]


def _numbered(starts: Expr) -> Expr:
    return starts.op.CumSum(starts.cast(INT32), 0).cast(INT64) - 1


def _ordering(x: Expr, axis: int) -> tuple[Precedes, int | None]:
    """How the slices along `axis` compare, and how many elements each has."""
    if x.rank == 1:
        return by_value(x), 1
    op = x.op
    rows = op.Flatten(x.transpose([axis, *(a for a in range(x.rank) if a != axis)]), axis=1)
    width = rows.dim(1)
    columns = iota(op, width)

    def first_where(mask: Expr) -> Expr:
        return op.ReduceMin(op.Where(mask, columns, width), axes=[-1], keepdims=0)

    def precedes(i: Expr, j: Expr) -> Expr:
        a, b = op.Gather(rows, i), op.Gather(rows, j)
        return first_where(less(a, b)) < first_where(less(b, a))

    return precedes, rows.shape[1]
