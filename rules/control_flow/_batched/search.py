"""ArgMax and ArgMin over axes whose sizes vary.

Nothing bounds those sizes, so a Loop searches one tile of every iteration's tensor at a time.
"""

import math
from collections.abc import Sequence

from onnxfix.graph import Expr, attribute
from onnxfix.rewrite import Declined

from ..._lib import INT64, Size, extreme, filled, iota, remainder
from ..._lib.scans import repeat
from .step import Step
from .values import Indices, Merged, Stacked, as_ragged, expanded, varies

_TILE_ELEMENTS = 4096
_MOST_TILES = 2**30


def search(step: Step) -> Stacked:
    op, node, x = step.op, step.node, step.operand(0)
    parts = x.parts if isinstance(x, Merged) else as_ragged(x)
    start = x.start if isinstance(x, Merged) else parts.rank - 1
    kept = parts.sizes[:start]
    if step.axis(start + 1) != start or attribute(node, "select_last_index"):
        raise Declined("it does not look for the first extreme along the last axis")
    if any(map(varies, kept)):
        raise Declined("the shape of its result varies")
    sizes = [filled(op, 0, step.trips, 1) + size for size in parts.sizes[start:]]
    side = round(_TILE_ELEMENTS ** (1 / len(sizes)))
    tiles = [op.Max((size + (side - 1)) / side, 1) for size in sizes]
    highest = node.op_type == "ArgMax"

    def per_row(table: Expr) -> Expr:
        return table.unsqueeze(*range(1, start + 1)).squeeze(-1)

    def visit(_: Expr, number: Expr, best: Expr, place: Expr) -> list[Expr]:
        # Positions past the end repeat the last one, and so never come first.
        corners = [digit * side for digit in _digits(number, tiles)]
        pairs = list(zip(corners, sizes, strict=True))
        indices: Indices = [op.Min(corner + iota(op, side), size - 1) for corner, size in pairs]
        tile = parts.read([*[None] * start, *indices])
        tile = expanded(tile, [step.trips, *kept, *[side] * len(sizes)])
        tile = tile.reshape(*[0] * (start + 1), side ** len(sizes))
        top = (op.ReduceMax if highest else op.ReduceMin)(tile, axes=[start + 1], keepdims=0)
        local = op.call(node.op_type, tile, axis=start + 1, keepdims=0)[0]
        found = op.constant(0, INT64)
        for (corner, size), digit in zip(pairs, _digits(local, [side] * len(sizes)), strict=True):
            found = found * per_row(size) + op.Min(per_row(corner) + digit, per_row(size) - 1)
        wins = (top > best if highest else top < best) | (op.Equal(top, best) & (found < place))
        return [number + 1, op.Where(wins, top, best), op.Where(wins, found, place)]

    each = math.prod(tiles[1:], start=tiles[0]).squeeze(1)
    passes = op.ReduceMax(op.Concat(each, [0], axis=0), keepdims=0)
    worst = expanded(extreme(op(node.inputs[0]), not highest), [step.trips, *kept])
    most = op.Min(op.vector(step.trips), 1) * _MOST_TILES
    state = [op.vector(0), worst, filled(op, 0, step.trips, *kept)]
    *_, place = repeat(op, most, state, visit, lambda number, *_: number.reshape() < passes)
    return Stacked(place.unsqueeze(start + 1) if attribute(node, "keepdims") else place)


def _digits(number: Expr, bases: Sequence[Size]) -> list[Expr]:
    """The most significant comes first."""
    digits = []
    for base in reversed(bases):
        digits.append(remainder(number, base))
        number = number / base
    return digits[::-1]
