"""A stable sort of any length. TensorRT's only sort is TopK, which stops at 3840 elements."""

from collections.abc import Callable

import onnx_ir as ir

from onnxfix.graph import Builder, Expr

from .arrays import remainder
from .numbers import INT32, INT64
from .scans import MAX_DOUBLINGS, doublings, repeat
from .sizes import Size, iota

Precedes = Callable[[Expr, Expr], Expr]
"""Given two tensors of positions, where the first one's item sorts strictly before the other's."""

_MOST_COMPARED_IN_PAIRS = 1 << 20
# Each pass of a bitonic sorter: its block size, and 1 if it mirrors the block instead of halving.
_PASSES = [
    (2**size, int(size == merged))
    for merged in range(1, MAX_DOUBLINGS + 1)
    for size in range(merged, 0, -1)
]


def less(a: Expr, b: Expr) -> Expr:
    """A total order, with NaN last."""
    if not a.dtype.is_floating_point():
        return a < b
    return (a < b) | (a.op.IsNaN(b) & ~a.op.IsNaN(a))


def by_value(keys: Expr) -> Precedes:
    return lambda i, j: less(keys.op.Gather(keys, i), keys.op.Gather(keys, j))


def sorted_order(op: Builder, size: Size, precedes: Precedes, width: int | None = 1) -> Expr:
    """The positions of `size` items, in sorted order. Comparing two reads `width` elements."""
    positions = iota(op, size)
    if not isinstance(size, int) or width is None or size**2 * width > _MOST_COMPARED_IN_PAIRS:
        return sort_positions(positions, precedes)
    earlier = _stably(precedes, positions.unsqueeze(0), positions.unsqueeze(1))
    ranks = op.ReduceSum(earlier.cast(INT32), axes=[1], keepdims=0)
    return op.ScatterElements(positions, ranks.cast(INT64), positions)


def sort_positions(items: Expr, precedes: Precedes) -> Expr:
    """Sort the last axis of a tensor of distinct positions, with a bitonic sorter in a Loop."""
    op, size = items.op, items.dim(-1)
    slots = iota(op, size)
    blocks, mirrors = (op.constant(column, INT64) for column in zip(*_PASSES, strict=True))

    def exchange(step: Expr, mine: Expr) -> list[Expr]:
        block = op.Gather(blocks, step)
        offset, half = remainder(slots, block), block / 2
        is_low = offset < half
        mirrored = slots + block - 1 - offset * 2
        halved = op.Where(is_low, slots + half, slots - half)
        partner = op.Where(op.Gather(mirrors, step).cast(ir.DataType.BOOL), mirrored, halved)
        # Every exchange puts the lesser item first, so slots past the end need no padding.
        theirs = op.Gather(mine, op.Where(partner < size, partner, slots), axis=items.rank - 1)
        return [op.Where(_stably(precedes, theirs, mine) ^ is_low, mine, theirs)]

    merges = doublings(op, size)
    twice = merges * (merges + 1)
    return repeat(op, twice // 2 if isinstance(twice, int) else twice / 2, [items], exchange)[0]


def _stably(precedes: Precedes, i: Expr, j: Expr) -> Expr:
    return precedes(i, j) | (~precedes(j, i) & (i < j))
