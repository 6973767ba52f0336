"""A Reshape to run-time sizes that is also right when the tensor is empty.

ONNX reads a size of 0 as "copy the input's size", and cannot work out a -1 beside a 0.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Sequence
from typing import TYPE_CHECKING

import onnx_ir as ir

from onnxfix.graph.analysis.constants import scalar
from onnxfix.graph.analysis.contents import contents
from onnxfix.graph.analysis.match import Op, match
from onnxfix.graph.dimensions import Dimension, equal, is_at_least, sizes_of
from onnxfix.graph.values import dims

if TYPE_CHECKING:
    from onnxfix.graph.editing.expression import Expr

_FIRST_OPSET_WITH_ALLOWZERO = 14
_COPY, _REST = 0, -1
_ONE_SIZE = Op("Gather", Op("Shape", "x", name="shape"), "axis")


class Zero(int):
    """The static size of an empty axis, or a multiple of it. It never means "copy"."""

    def __mul__(self, other: int) -> int:
        return self if isinstance(other, int) else NotImplemented

    __rmul__ = __floordiv__ = __mul__


def reshape(x: Expr, sizes: Sequence[int | Expr], rest: int | Expr | None = None) -> Expr:
    """See `Expr.reshape`."""
    op = x.op
    if any(not isinstance(size, int) and dims(size.value) not in ((), (1,)) for size in sizes):
        return op.Reshape(x, op.vector(*sizes))
    sizes = [_literal(x, axis, size) for axis, size in enumerate(sizes)]
    sizes = _without_wildcard(x, sizes, rest)
    if _REST in sizes or not any(_may_be_misread(x, *pair) for pair in enumerate(sizes)):
        result = op.Reshape(x, op.vector(*sizes))
    else:
        sizes = [x.dim(axis) if size == _COPY else size for axis, size in enumerate(sizes)]
        if op.opset >= _FIRST_OPSET_WITH_ALLOWZERO:
            result = op.Reshape(x, op.vector(*sizes), allowzero=1)
        else:
            result = op.Reshape(_with_zeros_to_copy(x, sizes), op.vector(*sizes))
    if not all(isinstance(size, int) for size in sizes):
        known = [size if isinstance(size, int) and size > 0 else None for size in sizes]
        result.value.shape = ir.Shape(known)
    return result


def reshape_like(x: Expr, like: Expr) -> Expr:
    """See `Expr.reshape_like`."""
    op, wanted = x.op, dims(like.value)
    if wanted is not None:
        if all(size or _copies_a_zero(x, axis) for axis, size in enumerate(wanted)):
            return op.Reshape(x, op.Shape(like))
        if op.opset < _FIRST_OPSET_WITH_ALLOWZERO:
            return reshape(x, like.sizes())
    return op.Reshape(x, op.Shape(like), allowzero=1)


def _literal(x: Expr, axis: int, size: int | Expr) -> int | Expr:
    is_misread = isinstance(size, Zero) and (dims(x.value) or ())[axis : axis + 1] != (0,)
    return x.op.vector(0) if is_misread else size


def _without_wildcard(
    x: Expr, sizes: Sequence[int | Expr], rest: int | Expr | None
) -> Sequence[int | Expr]:
    """The sizes with -1 replaced by what it stands for, if another size may be 0."""
    shape = dims(x.value)
    copied = [axis for axis, size in enumerate(sizes) if _is_size_of(x, axis, size)]
    others = [size for axis, size in enumerate(sizes) if axis not in copied and size != _REST]
    copies_no_zero = all(shape is not None and any(shape[axis : axis + 1]) for axis in copied)
    if _REST not in sizes or (copies_no_zero and all(map(_is_positive, others))):
        return sizes
    if rest is None and shape is not None and all(isinstance(size, int) for size in others):
        factors = [x.dim(axis) for axis in range(x.rank) if axis not in copied]
        rest = _quotient(factors, math.prod(size for size in others if isinstance(size, int)))
    if rest is None:
        return sizes
    return [size if size != _REST else x.op.vector(0) if rest == 0 else rest for size in sizes]


def _quotient(factors: list[int | Expr], divisor: int) -> int | Expr:
    static = math.prod(size for size in factors if isinstance(size, int))
    dynamic = [size for size in factors if not isinstance(size, int)]
    if not dynamic:
        return static // divisor
    total = functools.reduce(operator.mul, dynamic)
    total = total if static == 1 else total * static
    return total if divisor == 1 else total / divisor


def _may_be_misread(x: Expr, axis: int, size: int | Expr) -> bool:
    if isinstance(size, int) or _is_positive(size):
        return False
    return not (_is_size_of(x, axis, size) or _copies_a_zero(x, axis))


def _copies_a_zero(x: Expr, axis: int) -> bool:
    """Whether `x` can be empty along no other axis."""
    shape = dims(x.value) or ()
    return axis < len(shape) and all(shape[:axis] + shape[axis + 1 :])


def _is_size_of(x: Expr, axis: int, size: int | Expr) -> bool:
    if isinstance(size, int):
        return size == _COPY
    found = match(_ONE_SIZE, size.value)
    if found and found["x"] is x.value and dims(found["shape"]) == (len(dims(x.value) or ()),):
        return scalar(found["axis"]) == axis
    own = sizes_of(x.value) or ()
    return axis < len(own) and bool(equal(own[axis], _symbolic(size)))


def _is_positive(size: int | Expr) -> bool:
    return is_at_least(size if isinstance(size, int) else _symbolic(size), 1)


def _symbolic(size: Expr) -> Dimension:
    known = contents(size.value)
    return None if known is None else known.item()


def _with_zeros_to_copy(x: Expr, sizes: Sequence[int | Expr]) -> Expr:
    """The same elements. If there are none, each axis at which `sizes` may hold a 0 is empty."""
    op, axes = x.op, [axis for axis, size in enumerate(sizes) if not _is_positive(size)]
    row = op.Flatten(x, axis=0)
    count, cut = row.dim(1), [axis for axis in axes if axis != 1]
    if not cut:
        return row
    starts, ends = [0] * len(cut), op.vector(*[count] * len(cut))
    return op.Slice(row.unsqueeze(*range(2, axes[-1] + 1)), starts, ends, cut, [1] * len(cut))
