"""What a value of a Loop's body is in all iterations at once.

A plain Expr is the same in every iteration. The first axis of the others counts the iterations.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TypeVar

import onnx_ir as ir

from onnxfix.graph import Builder, Expr
from onnxfix.rewrite import Declined

from ..._lib import Size, clamp, iota, product

_Item = TypeVar("_Item")
Indices = list[Expr | None]
"""For each axis, the positions to read, as [iterations or 1, count]. None reads a whole axis."""


@dataclass(frozen=True)
class Stacked:
    """It has one shape in all iterations."""

    rows: Expr

    @property
    def rank(self) -> int:
        return self.rows.rank - 1


@dataclass(frozen=True)
class Ragged:
    """Its shape varies, so it is never made: it is a way to read any of its elements."""

    sizes: list[Size]
    """One that varies has the shape [iterations, 1]."""
    read: Callable[[Indices], Expr]
    """Gives what broadcasts to [iterations, *counts]. A position out of range gives any value."""
    is_filled: bool = True
    """No tensor behind it is empty, so it can be read out of range."""
    is_stacked: bool = False
    """It comes from a `Stacked` value, so reading a whole axis takes no more than that."""

    @property
    def rank(self) -> int:
        return len(self.sizes)


@dataclass(frozen=True)
class Merged:
    """A `Ragged` value with its axes from `start` on reshaped into one."""

    parts: Ragged
    start: int


Value = Expr | Stacked | Ragged | Merged


def varies(size: Size) -> bool:
    return isinstance(size, Expr) and size.rank == 2


def per_iteration(op: Builder, size: Size) -> Expr:
    """The size in a shape that broadcasts with `Indices`."""
    return size if isinstance(size, Expr) else op.vector(size)


def positions(op: Builder, index: Expr | None, size: Size) -> Expr:
    return iota(op, size).unsqueeze(0) if index is None else index


def spread(table: Expr, axis: int, rank: int) -> Expr:
    """[iterations, count], shaped to broadcast along `axis` of a value of `rank`."""
    return table.unsqueeze(*(other + 1 for other in range(rank) if other != axis))


def replaced(items: Sequence[_Item], axis: int, *new: _Item) -> list[_Item]:
    return [*items[:axis], *new, *items[axis + 1 :]]


def expanded(x: Expr, sizes: Sequence[Size]) -> Expr:
    """`x` broadcast to `sizes`, keeping what is known of them."""
    result = x.op.Expand(x, x.op.vector(*sizes))
    result.value.shape = ir.Shape([size if isinstance(size, int) else None for size in sizes])
    return result


def as_ragged(value: Value) -> Ragged:
    if isinstance(value, Ragged):
        return value
    if isinstance(value, Merged):
        raise Declined("it reads a reshaped tensor whose size varies")
    is_stacked = isinstance(value, Stacked)
    rows = value.rows if isinstance(value, Stacked) else value.unsqueeze(0)
    count, *sizes = rows.sizes()
    return Ragged(sizes, partial(gathered, rows, count), all(rows.shape[1:]), is_stacked)


def gathered(rows: Expr, count: Size, indices: Indices) -> Expr:
    """One Gather for all the axes that have indices. With a `count` of 1, one row serves all."""
    op, sizes = rows.op, [rows.dim(axis) for axis in range(1, rows.rank)]
    chosen = {axis: index for axis, index in enumerate(indices) if index is not None}
    if not chosen:
        return rows
    order = [*chosen, *(axis for axis in range(len(sizes)) if axis not in chosen)]
    table = rows.transpose([0, *(axis + 1 for axis in order)])
    rest = [sizes[axis] for axis in order[len(chosen) :]]
    # In a Loop, TensorRT-RTX crashes on a Reshape to a size that is computed from a count of boxes.
    is_plain = all(isinstance(size, int) and size for size in rest)
    table = table.reshape(-1 if is_plain else product([count, *(sizes[a] for a in chosen)]), *rest)
    row = iota(op, count).unsqueeze(*range(1, len(chosen) + 1))
    for place, (axis, index) in enumerate(chosen.items()):
        row = row * sizes[axis] + spread(clamp(index, 0, sizes[axis] - 1), place, len(chosen))
    return op.Gather(table, row).transpose([0, *(order.index(a) + 1 for a in range(len(sizes)))])
