import math
import operator

import onnx_ir as ir

from onnxfix.graph import Builder, Expr, attribute, is_constant, scalar
from onnxfix.graph.analysis.bounds import EXACT_IN_FLOAT, magnitude
from onnxfix.rewrite import Context, Lowering
from onnxfix.targets import Target
from onnxfix.targets.capabilities import CUMSUM_AS_LOOP
from onnxfix.targets.limits.indexing import FLOAT_TOP_K, LOSES_INFINITIES, MAX_TOP_K

from .._lib import FLOAT, INT32, INT64, filled, iota, swap_axes, true_first, widened
from .._lib.scans import scan
from .._lib.sorting import by_value, sort_positions

_MOST_ROUNDS = 4


class LowerTopK(Lowering):
    """Compute a TopK whose K is above 3840, or on TensorRT 8.5 of integers or a run-time K.

    For K up to 15360 on a static axis, it takes the best 3840, removes them, and repeats.
    Otherwise it sorts the whole axis in a Loop of about log2(n)^2 / 2 passes, which is slower and
    has no size limit. Nothing is masked with a special value, so infinities and ties stay right.
    """

    name = "lower-topk"
    limits = ("topk-large-k", "topk-dynamic-k", "topk-integers")
    example = """
        g (float[2,6000] x) => (float[2,5000] best, int64[2,5000] y) <int64[1] k = {5000}> {
            best, y = TopK(x, k)
        }"""
    near_miss = example.replace("5000", "3840")

    def fix(self, node: ir.Node, op: Builder, context: Context) -> list[Expr]:
        original, given = op.input(0), op.optional_input(1)
        axis, largest = attribute(node, "axis"), attribute(node, "largest", 1)
        k = attribute(node, "k") if given is None else given
        if given is not None and is_constant(given.value):
            k = scalar(given.value)
        x = swap_axes(widened(original), axis, -1)
        size = x.shape[-1]
        needed = k if isinstance(k, int) else size
        has_topk = x.dtype.is_floating_point() or not context.target.includes(FLOAT_TOP_K)
        if not has_topk and magnitude(original.value) <= EXACT_IN_FLOAT:
            x, has_topk = x.cast(FLOAT), True
        if has_topk and size and needed and needed <= _MOST_ROUNDS * MAX_TOP_K:
            order = _in_rounds(x, needed, largest, context.target)
        else:
            order = _by_sorting(x, largest)
        indices = swap_axes(order.slice(-1, 0, k), axis, -1)
        return [op.GatherElements(original, indices, axis=axis), indices]


def _in_rounds(x: Expr, k: int, largest: int, target: Target) -> Expr:
    op, last = x.op, x.rank - 1
    taken = min(k, MAX_TOP_K)
    _, best = op.call("TopK", x, [taken], axis=last, largest=largest, outputs=2)
    if target.includes(LOSES_INFINITIES) and magnitude(x.value) == math.inf:
        # It answers -1 for the worst infinity. Those come last, in the order of their positions.
        is_found = x > -math.inf if largest else x < math.inf
        best = op.Where(best < 0, _true_first(is_found, target).slice(last, 0, taken), best)
    if taken == k:
        return best
    ones = filled(op, 1, *x.sizes())
    remains = op.ScatterElements(ones, best, best * 0, axis=last)
    rest = _true_first(remains > 0, target).slice(last, 0, x.static_dim(last) - taken)
    later = _in_rounds(op.GatherElements(x, rest, axis=last), k - taken, largest, target)
    return op.Concat(best, op.GatherElements(rest, later, axis=last), axis=last)


def _true_first(mask: Expr, target: Target) -> Expr:
    ones, last = mask.cast(INT32), mask.rank - 1
    if target.includes(CUMSUM_AS_LOOP):
        return true_first(mask, scan(ones, last, operator.add).cast(INT64))
    return true_first(mask, mask.op.CumSum(ones, last).cast(INT64))


def _by_sorting(x: Expr, largest: int) -> Expr:
    op, keys = x.op, x.reshape(-1)
    ascending = by_value(keys)
    positions = iota(op, keys.dim(0)).reshape(*x.sizes())
    order = sort_positions(positions, (lambda i, j: ascending(j, i)) if largest else ascending)
    return order - positions.slice(-1, 0, 1)
