from collections.abc import Callable

import numpy as np
import onnx_ir as ir

from onnxfix.graph import Builder, Expr, attribute, constant
from onnxfix.graph.analysis.bounds import bounds
from onnxfix.rewrite import Context, Lowering
from onnxfix.targets.element_types import T

from .._lib.types.carriers import carried, from_carrier, wrapped


class LowerBitShift(Lowering):
    """Replace BitShift with multiplication or division by a power of two.

    The result is exact for negative numbers, for all 64 bits, and for amounts that are negative
    or as large as the type is wide, which shift every bit out.
    """

    name = "lower-bit-shift"
    operators = ("BitShift",)
    example = """
        g (uint8[6] x) => (uint8[6] y) <uint8 k = {3}> { y = BitShift<direction="RIGHT">(x, k) }
    """

    def fix(self, node: ir.Node, op: Builder, context: Context) -> Expr:
        dtype, x = op.input(0).dtype, carried(op.input(0))
        width = dtype.bitwidth
        per_amount = _lookup(carried(op.input(1)), width)
        if attribute(node, "direction") == "LEFT":
            return from_carrier(wrapped(x * per_amount(lambda k: 2**k % 2**width), dtype), dtype)
        # A divisor that would not fit leaves only the sign, so the dividend is cleared instead.
        widest = min(width, x.dtype.bitwidth - 1)
        keep = per_amount(lambda k: int(k < widest))
        divisor = per_amount(lambda k: 2**k if k < widest else 1)

        def shifted(positive: Expr) -> Expr:
            kept = constant(keep.value)
            return (positive if kept is not None and kept.all() else positive * keep) / divisor

        if bounds(x.value)[0] >= 0:
            return from_carrier(shifted(x), dtype)
        negative = -1 - shifted(-1 - x)
        if dtype == T.UINT64:  # clear the copies of the top bit
            negative = negative - per_amount(lambda k: -(2 ** (width - k)) if k else 0)
        return from_carrier(op.Where(x < 0, negative, shifted(x)), dtype)


def _lookup(amount: Expr, width: int) -> Callable[[Callable[[int], int]], Expr]:
    """Tabulates a function of the shift amount. Any amount out of range counts as `width`."""
    op, known = amount.op, constant(amount.value)
    if known is None:
        index = op.Where((amount < 0) | (amount > width), width, amount)

    def per_amount(function: Callable[[int], int]) -> Expr:
        bits = np.array([function(k) % 2**64 for k in range(width + 1)], np.uint64)
        table = bits.astype(amount.dtype.numpy())
        if known is None:
            return op.Gather(op.constant(table), index)
        return op.constant(table[np.where((known < 0) | (known > width), width, known)])

    return per_amount
