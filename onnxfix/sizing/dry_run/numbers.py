"""What the small tensors that sizes are computed from hold, as formulas."""

import functools
import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import onnx_ir as ir

from onnxfix.graph import Array
from onnxfix.graph.traits import ROUNDINGS, VIEWS
from onnxfix.sizing.dry_run.moves import slices
from onnxfix.sizing.dry_run.visit import MAX_ITEMS, Tensor, Unknown, Visit
from onnxfix.sizing.formulas import Formula, add, call, multiply, product, subtract

_KEEP_THE_LAST = VIEWS | {"Cast", "Expand", "Tile", "Transpose"}


def with_contents(visit: Visit) -> list[Tensor]:
    """The node's results, whose shapes are known already. Raises if nothing can be added."""
    node, results = visit.node, [visit.run[value] for value in visit.node.outputs]
    shape: Any = results[0].shape
    if node.domain or shape is None:
        return []
    if not all(type(size) is int for size in shape) or math.prod(shape) > MAX_ITEMS:
        is_index = node.outputs[0].dtype in (ir.DataType.INT64, ir.DataType.INT32)
        return [Tensor(shape, None, _last(visit))] if is_index else []
    if node.op_type == "Split":
        axis = visit.setting("axis")
        ends = np.cumsum([(result.shape or ())[axis] for result in results])
        return [Tensor(part.shape, part) for part in np.split(_items(visit, 0), ends[:-1], axis)]
    items = np.asarray(_computed(visit, shape), object).reshape(shape)
    return [Tensor(shape, items, items.flat[-1] if items.size else None)]


def _last(visit: Visit) -> Formula:
    name = visit.node.op_type
    if name == "Range" and visit.items("delta") == [1]:
        return subtract(visit.items("limit")[0], 1)
    if name not in _KEEP_THE_LAST and name not in ("Add", "Mul", "Sub"):
        return None
    tensors = (visit.tensor(position) for position in range(1 if name in _KEEP_THE_LAST else 2))
    lasts = [t.last if t.items is None else t.items.flat[-1] for t in tensors]
    if any(isinstance(visit.run.typical(last), float) for last in lasts):
        return None
    return lasts[0] if name in _KEEP_THE_LAST else _INTEGERS[name](*lasts)


def _items(visit: Visit, position: int) -> Array:
    if (items := visit.tensor(position).items) is None:
        raise Unknown
    return items


def _computed(visit: Visit, shape: tuple[int, ...]) -> Any:
    node, name = visit.node, visit.node.op_type
    match name:
        case "Shape":
            return visit.shape()[visit.setting("start") : visit.setting("end")]
        case "Size":
            return product(visit.shape())
        case "ConstantOfShape":
            value = visit.setting("value")
            return np.full(shape, 0.0 if value is None else value.numpy().item() * 1, object)
        case "Concat":
            parts = (visit.tensor(position) for position in range(len(node.inputs)))
            known = [np.full(p.shape or (), None) if p.items is None else p.items for p in parts]
            return np.concatenate(known, visit.setting("axis"))
    data = _items(visit, 0)
    match name:
        case _ if name in VIEWS:
            return data
        case "Gather":
            return np.take(data, _items(visit, 1).astype(np.int64), visit.setting("axis"))
        case "Slice":
            index = [slice(None)] * data.ndim
            for axis, start, end, step in slices(visit):
                index[axis] = slice(max(start, -data.shape[axis]), end + 0, step)
            return data[tuple(index)]
        case "Transpose":
            return data.transpose(visit.setting("perm"))
        case "Expand":
            return np.broadcast_to(data, shape)
        case "Range":
            return [add(data.item(), multiply(n, _items(visit, 2).item())) for n in range(*shape)]
        case "ReduceProd" | "ReduceMax" | "ReduceMin" if math.prod(shape) == 1:
            step = _function(visit, {"ReduceProd": "Mul"}.get(name, name.removeprefix("Reduce")))
            return functools.reduce(step, data.flat)
    operands = [_items(visit, position) for position in range(len(node.inputs))]
    return np.frompyfunc(_function(visit, name), len(operands), 1)(*operands)


def _function(visit: Visit, name: str) -> Callable[..., Formula]:
    source, dtype = visit.node.inputs[0], visit.node.outputs[0].dtype
    if source is None or source.dtype is None or dtype is None:
        raise Unknown
    if dtype.is_floating_point():
        rounded = partial(call, "double" if dtype == ir.DataType.DOUBLE else "float")
        return rounded if name == "Cast" else lambda *numbers: rounded(_FLOATS[name](*numbers))
    if name == "Cast" and dtype == ir.DataType.BOOL:
        return lambda a: _not(call("==", a, 0))
    if name == "Cast":
        return partial(call, "int") if source.dtype.is_floating_point() else lambda a: a
    if name == "Equal":
        return partial(_equal, visit)
    if name == "Mod" and visit.setting("fmod"):
        return lambda a, b: subtract(a, multiply(call("div", a, b), b))
    return _INTEGERS[name]


def _equal(visit: Visit, a: Formula, b: Formula) -> Formula:
    """Exporters test each size of an Expand against -1, which a computed one never is."""
    if -1 in (a, b) and None not in (a, b):
        return int(visit.run.typical(a) == visit.run.typical(b))
    return call("==", a, b)


def _not(truth: Formula) -> Formula:
    return subtract(1, truth)


_ANY_TYPE: dict[str, Callable[..., Formula]] = {
    "Min": partial(call, "min"),
    "Max": partial(call, "max"),
    "Where": partial(call, "where"),
}
_INTEGERS: dict[str, Callable[..., Formula]] = _ANY_TYPE | {
    "Add": add,
    "Sub": subtract,
    "Mul": multiply,
    "Div": partial(call, "div"),
    "Mod": partial(call, "mod"),
    "Neg": partial(subtract, 0),
    "Abs": lambda a: call("max", a, subtract(0, a)),
    "Less": partial(call, "<"),
    "Greater": lambda a, b: call("<", b, a),
    "LessOrEqual": lambda a, b: _not(call("<", b, a)),
    "GreaterOrEqual": lambda a, b: _not(call("<", a, b)),
    "Not": _not,
    "And": multiply,
    "Or": partial(call, "max"),
}
_FLOATS: dict[str, Callable[..., Formula]] = _ANY_TYPE | {
    "Add": partial(call, "+"),
    "Sub": partial(call, "-"),
    "Mul": partial(call, "*"),
    "Div": partial(call, "/"),
    "Neg": partial(call, "-", 0.0),
    "Reciprocal": partial(call, "/", 1.0),
    **{name: partial(call, name.lower()) for name in ROUNDINGS | {"Pow", "Sqrt"}},
}
