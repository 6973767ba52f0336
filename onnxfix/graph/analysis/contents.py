"""What small integer and bool tensors hold, element by element, in terms of named dimensions."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from onnxfix.graph import dimensions as size
from onnxfix.graph.analysis.constants import Array, constant, is_constant, remember_constant
from onnxfix.graph.schemas import attribute
from onnxfix.graph.traits import VIEWS
from onnxfix.graph.values import dims

MAX_ELEMENTS = 64
_KEY = "contents"
_LARGEST = {ir.DataType.INT64: 2**63 - 1, ir.DataType.INT32: 2**31 - 1, ir.DataType.BOOL: 1}

Contents = Array
"""An array of objects, each a `Size` or a bool."""


class _Unknown(Exception):
    pass


def contents(value: ir.Value | None) -> Contents | None:
    """None unless `value` is a small integer or bool tensor of static shape."""
    if value is None or not is_tracked(value):
        return None
    if _KEY not in value.meta:
        array = constant(value) if is_constant(value) else None
        return np.full(value.shape.numpy(), None) if array is None else array.astype(object)  # type: ignore[union-attr]
    return value.meta[_KEY]


def is_tracked(value: ir.Value) -> bool:
    if not isinstance(value.type, ir.TensorType) or value.dtype not in _LARGEST:
        return False
    shape = dims(value)
    return shape is not None and None not in shape and math.prod(shape) <= MAX_ELEMENTS  # type: ignore[arg-type]


def track_contents(node: ir.Node) -> None:
    """Record what the node's output holds. If that is all numbers, it counts as a constant."""
    value = node.outputs[0]
    if node.op_type not in _EVALUATORS or not is_tracked(value):
        return
    if (found := evaluate(node, [contents(source) for source in node.inputs])) is None:
        return
    value.meta[_KEY] = found
    if is_concrete(found) and value.dtype is not None:
        remember_constant(value, found.astype(value.dtype.numpy()))


def suppose_contents(value: ir.Value, item: size.Dimension) -> None:
    """Give a name to the one number in a subgraph's input."""
    if is_tracked(value):
        value.meta[_KEY] = np.full(value.shape.numpy(), item, object)  # type: ignore[union-attr]


def forget_contents(value: ir.Value) -> None:
    value.meta.pop(_KEY, None)


def is_concrete(array: Contents) -> bool:
    return all(isinstance(item, int) for item in array.flat)


def evaluate(node: ir.Node, inputs: Sequence[Contents | None]) -> Contents | None:
    """The contents of the first output, from those of the inputs."""
    largest = _LARGEST.get(node.outputs[0].dtype)  # type: ignore[arg-type]
    if node.domain or node.op_type not in _EVALUATORS or largest is None:
        return None
    given = zip(node.inputs, inputs, strict=True)
    if node.op_type not in ("Shape", "Size") and any(v is not None and a is None for v, a in given):
        return None
    try:
        result = np.asarray(_EVALUATORS[node.op_type](node, *inputs), object)
    except (_Unknown, IndexError, OverflowError, TypeError, ValueError):  # or an invalid node
        return None
    wraps = any(isinstance(item, int) and not ~largest <= item <= largest for item in result.flat)
    return None if wraps or result.size > MAX_ELEMENTS else result


def _numbers(array: Contents | None, otherwise: Any = None) -> Any:
    if array is None:
        return otherwise
    if not is_concrete(array):
        raise _Unknown
    return array.astype(np.int64).tolist()


def _shape(node: ir.Node, _: Any) -> list[size.Dimension]:
    if (sizes := size.sizes_of(node.inputs[0])) is None:
        raise _Unknown
    return sizes[attribute(node, "start") : attribute(node, "end")]


def _slice(node: ir.Node, data: Contents, *settings: Contents | None) -> Contents:
    names = ("starts", "ends", "axes", "steps")
    given = zip(names, (*settings, None, None, None, None), strict=False)
    starts, ends, axes, steps = (_numbers(array, attribute(node, name)) for name, array in given)
    index = [slice(None)] * data.ndim
    for position, axis in enumerate(axes or range(len(starts))):
        start = max(starts[position], -data.shape[axis])
        index[axis] = slice(start, ends[position], steps[position] if steps else 1)
    return data[tuple(index)]


def _reshape(node: ir.Node, data: Contents, *_: Any) -> Contents:
    shape = dims(node.outputs[0])
    if shape is None or None in shape:
        raise _Unknown
    return data.reshape(shape)  # type: ignore[arg-type]


def _cast(node: ir.Node, data: Contents) -> Any:
    if node.outputs[0].dtype == ir.DataType.BOOL:
        return _each(lambda item: _not(size.equal(item, 0)))(node, data)
    return _each(lambda item: int(item) if isinstance(item, bool) else item)(node, data)


def _filled(node: ir.Node, shape: Contents) -> Contents:
    if not is_tracked(node.outputs[0]) or "value" not in node.attributes:
        raise _Unknown
    return np.full(_numbers(shape), attribute(node, "value").numpy().item(), object)


def _reduce_product(node: ir.Node, data: Contents, *_: Any) -> Contents:
    if data.ndim != 1 or attribute(node, "noop_with_empty_axes"):
        raise _Unknown
    return _reshape(node, np.array(size.product(data), object))


def _modulo(a: size.Dimension, b: size.Dimension) -> size.Dimension:
    if not size.is_at_least(a, 0) or not size.is_at_least(b, 0):
        return None
    return size.subtract(a, size.multiply(size.divide(a, b), b))


def _not(truth: bool | None) -> bool | None:
    return None if truth is None else not truth


def _and(a: bool | None, b: bool | None) -> bool | None:
    return False if a is False or b is False else a and b


def _where(truth: bool | None, a: size.Dimension, b: size.Dimension) -> size.Dimension:
    return a if truth or a == b else None if truth is None else b


def _each(function: Callable[..., Any], arguments: int = 1) -> Callable[..., Any]:
    elementwise = np.frompyfunc(function, arguments, 1)
    return lambda node, *inputs: elementwise(*inputs)


def _pairwise(function: Callable[[Any, Any], Any]) -> Callable[..., Any]:
    elementwise = np.frompyfunc(function, 2, 1)
    return lambda node, *inputs: functools.reduce(elementwise, inputs)


_EVALUATORS: dict[str, Callable[..., Any]] = {
    "Shape": _shape,
    "Size": lambda node, data: size.product(_shape(node, data)),
    "Identity": lambda node, data: data,
    "Cast": _cast,
    "Gather": lambda node, data, at: np.take(data, _numbers(at), attribute(node, "axis")),
    "Slice": _slice,
    "Concat": lambda node, *parts: np.concatenate(parts, attribute(node, "axis")),
    "Transpose": lambda node, data: data.transpose(attribute(node, "perm")),
    "Expand": lambda node, data, _: np.broadcast_to(data, dims(node.outputs[0])),  # type: ignore[arg-type]
    "ConstantOfShape": _filled,
    "ReduceProd": _reduce_product,
    **dict.fromkeys(VIEWS - {"Identity"}, _reshape),
    "Add": _pairwise(size.add),
    "Sub": _pairwise(size.subtract),
    "Mul": _pairwise(size.multiply),
    "Div": _pairwise(size.divide),
    "Mod": _pairwise(_modulo),
    "Min": _pairwise(size.minimum),
    "Max": _pairwise(size.maximum),
    "Neg": _each(lambda a: size.multiply(a, -1)),
    "Abs": _each(lambda a: size.maximum(a, size.multiply(a, -1))),
    "Equal": _pairwise(size.equal),
    "Less": _pairwise(size.less),
    "Greater": _pairwise(lambda a, b: size.less(b, a)),
    "LessOrEqual": _pairwise(lambda a, b: _not(size.less(b, a))),
    "GreaterOrEqual": _pairwise(lambda a, b: _not(size.less(a, b))),
    "Not": _each(_not),
    "And": _pairwise(_and),
    "Or": _pairwise(lambda a, b: _not(_and(_not(a), _not(b)))),
    "Where": _each(_where, 3),
}
