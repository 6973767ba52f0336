"""Operators that move the elements of a value whose shape varies: each redirects the reads."""

import math
from collections.abc import Callable
from dataclasses import replace
from itertools import accumulate

from onnxfix.graph import Builder, Expr, attribute, parameter, scalar
from onnxfix.graph.traits import ELEMENTWISE
from onnxfix.rewrite import Declined

from ..._lib import FLOAT, INT32, INT64, Size, clamp, from_start
from .step import Step
from .values import (
    Indices,
    Merged,
    Ragged,
    Stacked,
    Value,
    as_ragged,
    gathered,
    per_iteration,
    positions,
    replaced,
    spread,
    varies,
)


def _elementwise(step: Step) -> Ragged:
    x, numbers = step.ragged(), step.operands()[1:]
    single = [n for n in numbers if isinstance(n, Expr) and set(n.shape) <= {1}]
    if len(single) < len(numbers) or len(step.result_shape()) != x.rank:
        raise Declined("it combines a tensor whose shape varies with more than numbers")
    return replace(x, read=lambda at: step.op.again(x.read(at), *single, node=step.node)[0])


def _constant_of_shape(step: Step) -> Ragged:
    op, rank, value = step.op, len(step.result_shape()), attribute(step.node, "value")
    number, dtype = (0, FLOAT) if value is None else (value.numpy().item(), value.dtype)
    sizes = [step.size(0, axis) for axis in range(rank)]
    return Ragged(sizes, lambda _: op.constant(number, dtype).unsqueeze(*range(rank + 1)))


def _concat(step: Step) -> Ragged:
    op, parts = step.op, [as_ragged(part) for part in step.operands()]
    if not all(part.is_filled for part in parts):
        raise Declined("one of its inputs may be empty")
    rank = parts[0].rank
    axis = step.axis(rank)
    ends = list(accumulate(part.sizes[axis] for part in parts))
    sizes = [min((part.sizes[at] for part in parts), key=varies) for at in range(rank)]
    parts = [fitted(op, part, replaced(sizes, axis, part.sizes[axis])) for part in parts]

    def read(indices: Indices) -> Expr:
        index = positions(op, indices[axis], ends[-1])
        result = parts[0].read(replaced(indices, axis, index))
        for part, start in zip(parts[1:], ends, strict=False):
            later = part.read(replaced(indices, axis, index - start))
            result = op.Where(spread(index < start, axis, rank), result, later)
        return result

    return Ragged(replaced(sizes, axis, ends[-1]), read)


def _gather(step: Step) -> Ragged:
    x, chosen = step.ragged(), step.rows(step.operand(1)).cast(INT64)
    axis = step.axis(x.rank)
    if chosen.rank > 2:
        raise Declined("its indices have more than one axis")
    table = from_start(chosen.unsqueeze(*range(chosen.rank, 2)), x.sizes[axis])

    if chosen.rank == 1:
        return _without_axis(x, axis, table if x.sizes[axis] != 1 else None)

    def read(indices: Indices) -> Expr:
        return x.read(replaced(indices, axis, gathered(table, step.trips, [indices[axis]])))

    return replace(x, sizes=replaced(x.sizes, axis, table.dim(1)), read=read)


def _without_axis(x: Ragged, axis: int, index: Expr | None) -> Ragged:
    def read(indices: Indices) -> Expr:
        return x.read([*indices[:axis], index, *indices[axis:]]).squeeze(axis + 1)

    return replace(x, sizes=replaced(x.sizes, axis), read=read)


def _reshape(step: Step) -> Value:
    """To a static shape, which settles a size; or to one whose last axis takes up the rest."""
    x, shape = step.ragged(), step.result_shape()
    fixed = [size for size in x.sizes if isinstance(size, int)]
    if all(shape) and all(fixed) and len(fixed) == x.rank - 1:
        settled = math.prod(filter(None, shape)) // math.prod(fixed)
        sizes: list[Size] = [size if isinstance(size, int) else settled for size in x.sizes]
        rows = step.rows(fitted(step.op, x, sizes))
        return Stacked(rows.reshape(0, *filter(None, shape)))
    start = len(shape) - 1
    if shape and all(shape[:start]) and list(shape[:start]) == x.sizes[:start]:
        return Merged(x, start)
    raise Declined("it mixes axes whose sizes vary with others")


def fitted(op: Builder, x: Ragged, sizes: list[Size]) -> Ragged:
    """`x`, where every valid run gives it these sizes."""

    def read(indices: Indices) -> Expr:
        axes = zip(indices, x.sizes, sizes, strict=True)
        return x.read([positions(op, i, new) if varies(old) else i for i, old, new in axes])

    return replace(x, sizes=sizes, read=read)


def _slice(step: Step) -> Ragged:
    x, node = step.ragged(), step.node
    if any(stride != 1 for stride in parameter(node, "steps", [])):
        raise Declined("its step is not 1")
    axes = parameter(node, "axes", []) or range(step.op(node.inputs[1]).static_dim(0))
    for position, axis in enumerate(axes):
        start, end = (step.entry(name, position).cast(INT64) for name in ("starts", "ends"))
        if scalar(start.value) != 0 or (scalar(end.value) or 0) < INT32.max:
            x = _window(x, axis % x.rank, start, end)
    return x


def _window(x: Ragged, axis: int, start: Expr, end: Expr) -> Ragged:
    op, size = start.op, per_iteration(start.op, x.sizes[axis])
    start, end = (clamp(from_start(bound, size), 0, size) for bound in (start, end))
    length = op.Max(end - start, 0)

    def read(indices: Indices) -> Expr:
        return x.read(replaced(indices, axis, positions(op, indices[axis], length) + start))

    return replace(x, sizes=replaced(x.sizes, axis, length), read=read)


def _squeeze(step: Step) -> Ragged:
    x, first = step.ragged(), step.op.constant([[0]], INT64)
    if not (axes := parameter(step.node, "axes", [])):
        raise Declined("it names no axes")
    for axis in sorted((axis % x.rank for axis in axes), reverse=True):
        x = _without_axis(x, axis, first if varies(x.sizes[axis]) else None)
    return x


def _transpose(step: Step) -> Ragged:
    x = step.ragged()
    perm = list(attribute(step.node, "perm") or range(x.rank)[::-1])

    def read(indices: Indices) -> Expr:
        before = [indices[perm.index(axis)] for axis in range(x.rank)]
        return x.read(before).transpose([0, *(axis + 1 for axis in perm)])

    return replace(x, sizes=[x.sizes[axis] for axis in perm], read=read)


def _unsqueeze(step: Step) -> Ragged:
    x, axes = step.ragged(), parameter(step.node, "axes")
    axes = sorted(axis % (x.rank + len(axes)) for axis in axes)
    sizes = list(x.sizes)
    for axis in axes:
        sizes.insert(axis, 1)

    def read(indices: Indices) -> Expr:
        kept = [index for axis, index in enumerate(indices) if axis not in axes]
        return x.read(kept).unsqueeze(*(axis + 1 for axis in axes))

    return replace(x, sizes=sizes, read=read)


def shape(step: Step) -> Value:
    op, node = step.op, step.node
    sizes = step.ragged().sizes[attribute(node, "start") : attribute(node, "end")]
    if not any(map(varies, sizes)):
        return op.vector(*sizes)
    columns = (per_iteration(op, size) for size in sizes)
    return Stacked(op.Concat(*(c if varies(c) else step.rows(c) for c in columns), axis=1))


OPERATORS: dict[str, Callable[[Step], Value]] = {
    **dict.fromkeys(ELEMENTWISE, _elementwise),
    "Concat": _concat,
    "ConstantOfShape": _constant_of_shape,
    "Gather": _gather,
    "Reshape": _reshape,
    "Slice": _slice,
    "Squeeze": _squeeze,
    "Transpose": _transpose,
    "Unsqueeze": _unsqueeze,
}
