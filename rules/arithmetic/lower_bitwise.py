import itertools

import numpy as np
import onnx_ir as ir

from onnxfix.graph import Builder, Expr, scalar
from onnxfix.graph.analysis.bounds import bounds, type_bounds
from onnxfix.rewrite import Context, Lowering
from onnxfix.targets.element_types import T

from .._lib.types.carriers import carried, from_carrier

_DIGIT_BITS = 4
_BASE = 1 << _DIGIT_BITS
_MAX_MASK_EDGES = 8


class LowerBitwise(Lowering):
    """Replace BitwiseAnd, BitwiseOr, BitwiseXor and BitwiseNot with integer arithmetic.

    The result is exact for negative numbers and for all 64 bits. A constant mask takes a Mod for
    each end of a run of ones. Two tensors are combined four bits at a time through a table,
    which is about 12 element-wise nodes for every four bits that the values can have.
    """

    name = "lower-bitwise"
    operators = ("BitwiseAnd", "BitwiseNot", "BitwiseOr", "BitwiseXor")
    example = """
        <ir_version: 8, opset_import: ["" : 18]>
        g (int32[6] x) => (int32[6] y) <int32 mask = {255}> { y = BitwiseAnd(x, mask) }
    """

    def fix(self, node: ir.Node, op: Builder, context: Context) -> Expr:
        dtype, a = op.input(0).dtype, carried(op.input(0))
        if node.op_type == "BitwiseNot":
            ones = -1 if dtype.is_signed() or dtype == T.UINT64 else type_bounds(dtype)[1]
            return from_carrier(ones - a, dtype)
        b = carried(op.input(1))
        both = _with_mask(a, b)
        both = _with_mask(b, a) if both is None else both
        both = _by_table(a, b) if both is None else both
        if node.op_type == "BitwiseAnd":
            return from_carrier(both, dtype)
        # The two terms share no bit, so their sum cannot overflow.
        return from_carrier((a - both) + (b if node.op_type == "BitwiseOr" else b - both), dtype)


def _with_mask(x: Expr, mask: Expr) -> Expr | None:
    """x & mask, if the mask is one number with few runs of ones."""
    if (number := scalar(mask.value)) is None:
        return None
    width = x.dtype.bitwidth
    bits = [0, *((number >> position) & 1 for position in range(width)), 0]
    edges = [position for position in range(width + 1) if bits[position] != bits[position + 1]]
    if not 0 < len(edges) <= _MAX_MASK_EDGES:
        return None
    runs = [
        _low_bits(x, end) - _low_bits(x, start) if start else _low_bits(x, end)
        for start, end in zip(edges[::2], edges[1::2], strict=True)
    ]
    total = sum(runs[1:], runs[0])
    return (
        total + np.zeros([1] * mask.rank, np.int64) if mask.rank and x.rank < mask.rank else total
    )


def _low_bits(x: Expr, count: int) -> Expr:
    if count == x.dtype.bitwidth:
        return x
    if count == x.dtype.bitwidth - 1:  # 2^count itself does not fit
        return x.op.Where(x < 0, x - -(2**count), x)
    return x.op.Mod(x, 2**count)


def _by_table(a: Expr, b: Expr) -> Expr:
    op = a.op
    ranges = [tuple(map(int, bounds(x.value))) for x in (a, b)]
    # An operand that is never negative clears every bit above its own.
    unsigned = [high.bit_length() for low, high in ranges if low >= 0]
    signed = 1 + max(max(n, -1 - n).bit_length() for n in itertools.chain(*ranges))
    count = max(1, -(-min(unsigned, default=signed) // _DIGIT_BITS))
    table = np.bitwise_and.outer(range(_BASE), range(_BASE)).ravel().astype(a.dtype.numpy())
    top_table = table if unsigned else np.where(table < _BASE // 2, table, table - _BASE)
    places = [x * _BASE + y for x, y in zip(_digits(a, count), _digits(b, count), strict=True)]
    result, lower = op.Gather(op.constant(top_table), places.pop()), op.constant(table)
    for place in reversed(places):
        result = result * _BASE + op.Gather(lower, place)
    return result


def _digits(x: Expr, count: int) -> list[Expr]:
    """The lowest digits of the two's complement, lowest first."""
    digits = [x.op.Mod(x, _BASE)]
    for _ in range(count - 1):
        x = (x - digits[-1]) / _BASE
        digits.append(x.op.Mod(x, _BASE))
    return digits
