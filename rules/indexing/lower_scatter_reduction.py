import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from onnxfix.errors import Declined
from onnxfix.graph import Builder, Expr, attribute, constant, producer
from onnxfix.rewrite import Context, Lowering

from .._lib import INT64, Combine, along, extreme, from_start, iota, widened
from .._lib.scans import scan
from .._lib.sorting import by_value, sorted_order

_MOST_MASKED_ELEMENTS = 1 << 22


class _Reduction(NamedTuple):
    combine: Combine
    operator: str | None = None
    neutral: Callable[[Expr], Expr | int] = lambda x: 0


_REDUCTIONS = {
    "none": _Reduction(lambda earlier, later: later),
    "add": _Reduction(lambda a, b: a + b, "ReduceSum"),
    "mul": _Reduction(lambda a, b: a * b, "ReduceProd", lambda x: 1),
    "max": _Reduction(lambda a, b: a.op.Max(a, b), "ReduceMax", lambda x: extreme(x, False)),
    "min": _Reduction(lambda a, b: a.op.Min(a, b), "ReduceMin", lambda x: extreme(x, True)),
}


class LowerScatterReduction(Lowering):
    """Compute a scatter that adds, multiplies or takes the maximum or minimum.

    TensorRT 8 silently overwrites instead, 10 and 11 refuse it for ScatterND, and TensorRT-RTX
    refuses it altogether. Small scatters (targets x updates up to 2^22) mask the updates for each
    target and reduce them. Larger and dynamic ones sort the updates by target in a Loop of about
    log2(n)^2 / 2 passes and combine neighbours, so memory is linear and there is no size limit.
    An infinite or NaN update affects only its own target. Floats are summed in another order.
    """

    name = "lower-scatter-reduction"
    limits = ("scatter-reduction", "scatter-surplus-indices")
    example = """
        g (float[4,3] x, int64[5,1] indices, float[5,3] updates) => (float[4,3] y) {
            y = ScatterND<reduction="add">(x, indices, updates)
        }"""
    near_miss = example.replace('<reduction="add">', "")

    def fix(self, node: ir.Node, op: Builder, context: Context) -> Expr:
        kind = attribute(node, "reduction", "none")
        if kind not in _REDUCTIONS:
            raise Declined(f"{kind!r} is not a reduction that the standard defines")
        original, indices = op.input(0), op.input(1).cast(INT64)
        data, updates = widened(original), widened(op.input(2))
        if node.op_type == "ScatterND":
            result = _scatter_nd(data, indices, updates, _REDUCTIONS[kind])
        else:
            axis = attribute(node, "axis") % data.rank
            result = _scatter_elements(data, indices, updates, axis, _REDUCTIONS[kind])
        if all(data.shape):
            return op.Reshape(result, op.Shape(data), allowzero=0).cast(original.dtype)
        return result.reshape_like(data).cast(original.dtype)


def _scatter_nd(data: Expr, indices: Expr, updates: Expr, reduction: _Reduction) -> Expr:
    op, depth = data.op, indices.static_dim(-1)
    tuples = op.Flatten(indices, axis=indices.rank - 1)
    targets = _flat(
        [from_start(op.Gather(tuples, a, axis=1), data.dim(a)) for a in range(depth)], data
    )
    rows = op.Flatten(updates, axis=indices.rank - 1)
    return _scatter_rows(op.Flatten(data, axis=depth), targets, rows, reduction)


def _scatter_elements(
    data: Expr, indices: Expr, updates: Expr, axis: int, reduction: _Reduction
) -> Expr:
    op, rank = data.op, data.rank
    if (column := _repeated_column(indices, data, axis)) is not None:
        targets = from_start(column, data.dim(0))
        return _scatter_rows(op.Flatten(data), targets, op.Flatten(updates), reduction)
    coordinates = [along(iota(op, indices.dim(a)), a, rank) for a in range(rank)]
    coordinates[axis] = from_start(indices, data.dim(axis))
    targets = _flat(coordinates, data).reshape(-1)
    return _scatter_rows(
        op.Flatten(data, axis=rank), targets, op.Flatten(updates, axis=rank), reduction
    )


def _repeated_column(indices: Expr, data: Expr, axis: int) -> Expr | None:
    """Graph networks broadcast one index over each row, and sorting rows is far less work."""
    expand = producer(indices.value, "Expand")
    if axis or expand is None or None in data.shape[1:] or indices.shape[1:] != data.shape[1:]:
        return None
    source = indices.op(expand.inputs[0])
    if source.value.shape is None or source.shape[1:] != (1,) * (data.rank - 1):
        return None
    return indices.op.Expand(source.reshape(-1), indices.op.vector(indices.dim(0)))


def _flat(coordinates: list[Expr], data: Expr) -> Expr:
    flat = coordinates[0]
    for axis, coordinate in enumerate(coordinates[1:], 1):
        flat = flat * data.dim(axis) + coordinate
    return flat


def _scatter_rows(data: Expr, targets: Expr, updates: Expr, reduction: _Reduction) -> Expr:
    """`data[targets[i]] = combine(data[targets[i]], updates[i])`, for each i in turn."""
    op = data.op
    if 0 in updates.shape:
        return data
    if (known := constant(targets.value)) is not None and len(np.unique(known)) == len(known):
        combined = reduction.combine(op.Gather(data, targets), updates)
        return op.ScatterND(data, targets.unsqueeze(1), combined)
    work = math.prod(size or math.inf for size in (data.shape[0], *updates.shape))
    # onnxruntime reduces integers through floats, which would fail the comparison.
    if work > _MOST_MASKED_ELEMENTS or not reduction.operator or not data.dtype.is_floating_point():
        return _by_sorting(data, targets, updates, reduction.combine)
    hits = op.Equal(iota(op, data.dim(0)).unsqueeze(1), targets).unsqueeze(2)
    masked = op.Where(hits, updates, reduction.neutral(data))
    return reduction.combine(data, op.call(reduction.operator, masked, axes=[1], keepdims=0)[0])


def _by_sorting(data: Expr, targets: Expr, updates: Expr, combine: Combine) -> Expr:
    op, count, rows = data.op, updates.dim(0), data.dim(0)
    order = sorted_order(op, count, by_value(targets))
    targets = op.Gather(targets, order)
    totals = scan(op.Gather(updates, order), 0, combine, groups=targets)
    ends_run = ~op.Equal(targets, op.Concat(targets, [-1], axis=0).slice(0, 1, None))
    # Unfinished totals go to spare rows, so that no row is written twice.
    places = op.Where(ends_run, targets, iota(op, count) + rows)
    roomy = op.Concat(data, updates, axis=0)
    written = op.ScatterND(roomy, places.unsqueeze(1), combine(op.Gather(data, targets), totals))
    return written.slice(0, 0, rows)
