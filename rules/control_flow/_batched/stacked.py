"""Operators on values that have one shape in all iterations: each gains a first axis."""

from collections.abc import Callable

from onnxfix.graph import Expr, attribute, parameter
from onnxfix.graph.traits import ELEMENTWISE, FOLDS
from onnxfix.rewrite import Declined

from .step import Step
from .values import Stacked, Value


def _at_rank(rows: Expr, rank: int) -> Expr:
    return rows.unsqueeze(*range(1, rank + 2 - rows.rank))


def _shifted(axes: list[int]) -> list[int]:
    return [axis + 1 if axis >= 0 else axis for axis in axes]


def _same_throughout(value: Value) -> Expr:
    if not isinstance(value, Expr):
        raise Declined("one of its settings varies")
    return value


def _elementwise(step: Step) -> Expr:
    rank = len(step.result_shape())
    inputs = [x if isinstance(x, Expr) else _at_rank(step.rows(x), rank) for x in step.operands()]
    return step.op.again(*inputs, node=step.node)[0]


def _clip(step: Step) -> Expr:
    limits = (v and _same_throughout(step.value(v)) for v in step.node.inputs[1:])
    return step.op.again(step.rows(), *limits, node=step.node)[0]


def _concat(step: Step) -> Expr:
    parts = [step.rows(part) for part in step.operands()]
    return step.op.Concat(*parts, axis=step.axis(parts[0].rank - 1) + 1)


def _expand(step: Step) -> Expr:
    rows = _at_rank(step.rows(), len(step.result_shape()))
    return step.op.Expand(rows, _same_throughout(step.operand(1)))


def _gather(step: Step) -> Expr:
    data, indices = step.operands()
    if isinstance(data, Stacked):
        return step.op.Gather(data.rows, _same_throughout(indices), axis=step.axis(data.rank) + 1)
    table = _same_throughout(data)
    axis = step.axis(table.rank)
    picked = step.op.Gather(table, step.rows(indices), axis=axis)
    return picked.transpose([axis, *range(axis), *range(axis + 1, picked.rank)])


def _reduce(step: Step) -> Expr:
    rows, node = step.rows(), step.node
    if not (axes := parameter(node, "axes", [])) and attribute(node, "noop_with_empty_axes"):
        return rows
    if not (axes := _shifted(axes) or list(range(1, rows.rank))):
        return rows
    return step.op.call(node.op_type, rows, axes=axes, keepdims=attribute(node, "keepdims"))[0]


def _reshape(step: Step) -> Expr:
    if not all(shape := step.result_shape()):
        raise Declined("the shape of its result is not static")
    return step.rows().reshape(0, *filter(None, shape))


def _slice(step: Step) -> Expr:
    starts, ends = (_same_throughout(step.operand(name)) for name in ("starts", "ends"))
    axes = parameter(step.node, "axes", []) or list(range(starts.static_dim(0)))
    steps = parameter(step.node, "steps", []) or [1] * len(axes)
    return step.op.Slice(step.rows(), starts, ends, _shifted(axes), steps)


def _squeeze(step: Step) -> Expr:
    if not (axes := parameter(step.node, "axes", [])):
        return _reshape(step)
    return step.rows().squeeze(*_shifted(axes))


def _transpose(step: Step) -> Expr:
    rows = step.rows()
    perm = attribute(step.node, "perm") or range(rows.rank - 1)[::-1]
    return rows.transpose([0, *(axis + 1 for axis in perm)])


OPERATORS: dict[str, Callable[[Step], Expr]] = {
    **dict.fromkeys(ELEMENTWISE, _elementwise),
    **dict.fromkeys(FOLDS | {"ReduceMean"}, _reduce),
    "Clip": _clip,
    "Concat": _concat,
    "Expand": _expand,
    "Flatten": _reshape,
    "Gather": _gather,
    "Reshape": _reshape,
    "Slice": _slice,
    "Squeeze": _squeeze,
    "Transpose": _transpose,
    "Unsqueeze": lambda step: step.rows().unsqueeze(*_shifted(parameter(step.node, "axes"))),
}
