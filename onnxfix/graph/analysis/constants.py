"""The values of tensors that do not depend on the model's inputs."""

import math
from collections.abc import Iterable
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from onnxfix.errors import Declined
from onnxfix.graph.declarations import is_overridable
from onnxfix.graph.schemas import attribute, named_input, schema
from onnxfix.graph.scopes import subgraphs
from onnxfix.graph.traits import RANDOM
from onnxfix.graph.values import dims, producer

MAX_FOLDED_ELEMENTS = 1 << 26
_MAX_CACHED_ELEMENTS = 1 << 16
_IS_CONSTANT = "is_constant"
_CACHED = "constant"

Array = NDArray[Any]


def stored(value: ir.Value) -> ir.TensorProtocol | None:
    """The tensor behind an initializer or a Constant node. No weights are read."""
    if value.const_value is not None:
        return None if is_overridable(value) else value.const_value
    node = producer(value, "Constant")
    if node is None or len(node.attributes) != 1:
        return None
    return ir.convenience.get_const_tensor(value)


def is_constant(value: ir.Value | None) -> bool:
    """Whether a value follows from weights and static shapes alone. No weights are read."""
    if value is None:
        return False
    pending = [value]
    while pending:
        current = pending[-1]
        if _IS_CONSTANT in current.meta:
            pending.pop()
            continue
        sources = _sources(current)
        if sources is None or any(s.meta.get(_IS_CONSTANT) is False for s in sources):
            current.meta[_IS_CONSTANT] = False
        elif undecided := [source for source in sources if _IS_CONSTANT not in source.meta]:
            pending.append(undecided[0])
        else:
            current.meta[_IS_CONSTANT] = True
    return value.meta[_IS_CONSTANT]


def constant(value: ir.Value | None) -> Array | None:
    """The value's contents, computed if need be; None when they are only known at run time."""
    if value is None or not is_constant(value):
        return None
    known: dict[ir.Value, Array] = {}
    pending = [value]
    while pending:
        current = pending[-1]
        if current in known:
            pending.pop()
        elif _CACHED in current.meta:
            known[current] = current.meta[_CACHED]
        elif missing := [source for source in _sources(current) or () if source not in known]:
            pending.extend(missing)
        elif (array := _compute(current, known)) is None:
            return None
        else:
            known[current] = array
            if array.size <= _MAX_CACHED_ELEMENTS and not current.is_initializer():
                current.meta[_CACHED] = array
    return known[value]


def scalar(value: ir.Value | None) -> Any:
    """The Python number in a constant of one element, else None."""
    shape = dims(value)
    if shape is not None and any(dim not in (1, None) for dim in shape):
        return None
    array = constant(value)
    return array.item() if array is not None and array.size == 1 else None


def parameter(node: ir.Node, name: str, default: Any = None) -> Any:
    """A setting such as `axes`, as Python values, whether this opset has it as attribute or input.

    Declines when it is an input that is only known at run time.
    """
    value = named_input(node, name)
    if value is None:
        return attribute(node, name, default)
    array = constant(value)
    if array is None:
        raise Declined(f"its {name} input is only known at run time")
    return array.tolist()


def remember_constant(value: ir.Value, array: Array) -> None:
    """Record contents that were proved another way, such as from symbolic shapes."""
    value.meta[_IS_CONSTANT], value.meta[_CACHED] = True, array


def forget_constant(value: ir.Value) -> None:
    """Drop a remembered constant, because an assumption behind it turned out false."""
    value.meta.pop(_IS_CONSTANT, None)
    value.meta.pop(_CACHED, None)


def forget_unknowns(values: Iterable[ir.Value]) -> None:
    """Rewrites keep what values hold, but can make more of them known."""
    for value in values:
        if _CACHED not in value.meta:
            value.meta.pop(_IS_CONSTANT, None)


def _sources(value: ir.Value) -> list[ir.Value] | None:
    """What `value` is computed from; None when it cannot be constant."""
    node = value.producer()
    if node is None:
        return None if stored(value) is None else []
    if node.domain or schema(node) is None or node.op_type in RANDOM or subgraphs(node):
        return None
    if node.op_type == "Dropout" and named_input(node, "training_mode") is not None:
        return None
    if _static_shape(node) is not None:
        return []
    return [source for source in node.inputs if source is not None]


def _static_shape(node: ir.Node) -> Array | None:
    """The result of a node that reads only static dimensions of a shape."""
    picks = node.op_type in ("Gather", "Slice")
    reader = producer(named_input(node, 0), "Shape") if picks else node
    if reader is None or reader.op_type not in ("Shape", "Size"):
        return None
    if (shape := dims(named_input(reader, 0))) is None:
        return None
    sizes = np.array(shape[attribute(reader, "start") : attribute(reader, "end")], object)
    if picks:
        try:
            sizes = np.asarray(sizes[_picked(node)], object)
        except (Declined, IndexError, TypeError, ValueError):
            return None
    if None in sizes.flat:
        return None
    array = sizes.astype(np.int64)
    return np.asarray(array.prod()) if node.op_type == "Size" else array


def _picked(node: ir.Node) -> Any:
    if node.op_type == "Gather":
        return np.array(parameter(node, "indices"), np.int64)
    (start,), (end,) = parameter(node, "starts"), parameter(node, "ends")
    return slice(start, end, *parameter(node, "steps", [1]))


def _compute(value: ir.Value, known: dict[ir.Value, Array]) -> Array | None:
    if (tensor := stored(value)) is not None:
        return tensor.numpy()
    node = value.producer()
    assert node is not None
    if (shape := _static_shape(node)) is not None:
        return shape
    if any(source is not None and source not in known for source in node.inputs):
        return None
    inputs = [None if source is None else known[source] for source in node.inputs]
    if node.op_type == "Identity":
        return inputs[0]
    try:
        if _elements_made(node, inputs) > MAX_FOLDED_ELEMENTS:
            return None
        result = _evaluate(node, inputs)[value.index() or 0]
    except Exception:  # onnx.reference raises anything; the value is then simply not known
        return None
    if not isinstance(result, np.ndarray | np.generic):
        return None
    return np.asarray(result, None if value.dtype is None else value.dtype.numpy())


def _elements_made(node: ir.Node, inputs: list[Any]) -> float:
    """The size of a node's result, where it can far exceed that of its inputs."""
    match node.op_type:
        case "ConstantOfShape":
            return math.prod(inputs[0].tolist())
        case "Expand":
            return math.prod(np.broadcast_shapes(inputs[0].shape, tuple(inputs[1])))
        case "Tile":
            return inputs[0].size * math.prod(inputs[1].tolist())
        case "Range":
            return (inputs[1].item() - inputs[0].item()) / inputs[2].item()
    return max(math.prod(dim or 1 for dim in dims(value) or ()) for value in node.outputs)


def _evaluate(node: ir.Node, inputs: list[Array | None]) -> list[Any]:
    from onnx.reference import ReferenceEvaluator

    proto = ir.serde.serialize_node(node)
    feeds = {name: array for name, array in zip(proto.input, inputs, strict=False) if name}
    opsets = {"": node.version} if node.version else None
    with np.errstate(all="ignore"):
        return list(ReferenceEvaluator(proto, opsets=opsets).run(None, feeds))
