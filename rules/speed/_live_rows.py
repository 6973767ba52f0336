"""Finds the rows of a Softmax that are not masked throughout, from its masks alone."""

import enum
import math
from collections.abc import Iterator, Sequence

import numpy as np
import onnx_ir as ir

from onnxfix.graph import (
    HALVES,
    Builder,
    Expr,
    Op,
    constant,
    dims,
    is_constant,
    match,
    producer,
    scalar,
)
from onnxfix.graph.traits import MOVES, NORMS, PRODUCTS, VIEWS
from onnxfix.graph.walks import behind, reach, remembered, search_back, sources_of

from .._lib import FLOAT
from ._scores import Join, joins_before

# A mask beyond this can overflow FP16 when a score is added to it.
_HUGE = 2.0**15
_NO_KEY = 2**31 - 1
_CAUSAL = Op("LessOrEqual", "keys", "queries", name="test")
_MODEST = (*PRODUCTS, *NORMS, "Cos", "Sigmoid", "Sin", "Softmax", "Tanh")
_KEEP_MODEST = (*MOVES, "Add", "Cast", "Mul", "Neg", "Sqrt", "Sub")


class Rows(enum.Enum):
    ALL = enum.auto()
    UNKNOWN = enum.auto()


def live_rows(op: Builder, softmax: ir.Node, reads_mask: bool) -> Expr | Rows:
    """Booleans that broadcast to the Softmax's result, with a last axis of 1.

    Unless `reads_mask`, they are never computed at run time.
    """
    joins, scores = joins_before(softmax)
    if _may_be_huge(scores):
        return Rows.UNKNOWN
    hiding = [join for join in joins if _may_be_huge(_numbers(join))]
    if not hiding:
        return Rows.ALL
    masked = [softmax.inputs[0], *(join.node.outputs[0] for join in joins)]
    overflows = any(op(value).dtype in HALVES for value in masked)
    if hiding == joins[:1] and (choice := _choice(hiding[0])):
        condition, sees_if, hidden = choice
        if hidden == -math.inf and (reads_mask or is_constant(condition)):
            return _any_in_row(op, condition, sees_if)
        if math.isfinite(hidden) and not overflows and _numbers(hiding[0]).dtype not in HALVES:
            return Rows.ALL
    if overflows or not reads_mask:
        return Rows.UNKNOWN
    bias = op.constant(0, FLOAT)
    for join in reversed(joins):
        numbers = op(_numbers(join)).cast(FLOAT)
        if join.node.op_type == "Where":
            choices = (bias, numbers) if join.scores == 1 else (numbers, bias)
            bias = op.Where(op(join.operand(0)), *choices)
        elif join in hiding:
            bias = bias + numbers
    return _any_in_row(op, (bias > -math.inf).value, True)


def _numbers(join: Join) -> ir.Value:
    """What is added to the scores, or takes their place."""
    return join.operand(join.mask if join.node.op_type == "Add" else 3 - join.scores)


def _choice(join: Join) -> tuple[ir.Value, bool, float] | None:
    """A condition, the value of it that shows a key, and the one number that hides the others."""
    node = join.node
    if node.op_type == "Add":
        if not (chooser := producer(behind(_numbers(join), "Identity"), "Where")):
            return None
        node = chooser
    condition, *options = node.inputs
    huge = [i for i, value in enumerate(options) if _may_be_huge(value)]
    hidden = scalar(options[huge[0]]) if len(huge) == 1 else None
    return None if hidden is None or condition is None else (condition, huge == [1], hidden)


def _any_in_row(op: Builder, condition: ir.Value, wanted: bool) -> Expr | Rows:
    """The layers that share a condition share the answer."""
    if (known := constant(condition)) is not None and known.size:
        live = (np.atleast_1d(known) == wanted).any(-1, keepdims=True)
        return Rows.ALL if live.all() else op.constant(live)
    key = live_rows, condition, wanted, op.node.graph
    if (earlier := remembered().get(key)) is not None and earlier.graph is not None:
        return op(earlier)
    if not wanted or (rows := _after_first_key(op, condition)) is None:
        sees = op(condition) if wanted else ~op(condition)
        sees = sees.unsqueeze(0) if dims(condition) == () else sees
        rows = op.ReduceMax(sees.cast(FLOAT), axes=[-1]) > 0
    remembered()[key] = rows.value
    return rows


def _after_first_key(op: Builder, condition: ir.Value) -> Expr | None:
    """Under a causal mask, a query is live from the first key that is no padding.

    TensorRT computes such a mask inside the attention kernel, unless something else reads it.
    """
    terms = [value for value in reach([condition], _conjuncts) if not _conjuncts(value)]
    causal = [found for value in terms if (found := match(_CAUSAL, value))]
    if len(causal) != 1:
        return None
    keys, queries = causal[0]["keys"], causal[0]["queries"]
    padding = [value for value in terms if value is not causal[0]["test"]]
    is_separate = _is_unit(queries, -1) and all(_is_unit(value, -2) for value in (keys, *padding))
    if not is_separate or not producer(behind(keys, *VIEWS), "Range") or not _is_integral(keys):
        return None
    positions = op(keys)
    for kept in padding:
        positions = op.Where(op(kept), positions, _NO_KEY)
    return op.ReduceMin(positions, axes=[-1]) <= op(queries)


def _conjuncts(value: ir.Value) -> Sequence[ir.Value | None]:
    node = producer(value, "And", "Cast", "Expand", "Identity")
    operands = node.inputs[: 2 if node.op_type == "And" else 1] if node else ()
    return operands if all(v and v.dtype == ir.DataType.BOOL for v in operands) else ()


def _is_unit(value: ir.Value, axis: int) -> bool:
    shape = dims(value)
    return shape is not None and (len(shape) < -axis or shape[axis] == 1)


def _may_be_huge(value: ir.Value | None) -> bool:
    return search_back(value, _modest_sources, _is_unbounded) is not None


def _modest_sources(value: ir.Value) -> Iterator[ir.Value | None]:
    if not is_constant(value) and (producer(value, *_KEEP_MODEST) or _divides_by_number(value)):
        yield from (v for v in sources_of(value) if v and not _is_integral(v))


def _is_unbounded(value: ir.Value) -> bool:
    if producer(value, *_MODEST):
        return False
    if is_constant(value):
        array = constant(value)
        return array is None or not np.all(np.abs(array.astype(np.float32)) < _HUGE)
    return not (producer(value, *_KEEP_MODEST) or _divides_by_number(value))


def _divides_by_number(value: ir.Value) -> bool:
    node = producer(value, "Div")
    return node is not None and bool(scalar(node.inputs[1]))


def _is_integral(value: ir.Value) -> bool:
    return value.dtype is not None and not value.dtype.is_floating_point()
