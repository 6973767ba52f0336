"""Nodes that do nothing once shapes are static, or that repeat another."""

from collections.abc import Hashable, Iterator

import numpy as np
import onnx_ir as ir

from onnxfix.graph import (
    Builder,
    dims,
    is_constant,
    named_input,
    parameter,
    scalar,
    schema,
    stored,
    subgraphs,
    walk,
)
from onnxfix.graph.io.load import sort
from onnxfix.graph.traits import QUANTIZERS, RANDOM, VIEWS

from ._merging import Change, axis_order, is_static, merged

_SAME_IF_SAME_SHAPE = VIEWS | {"Concat", "Expand", "Split", "Tile"}
_NEVER_SHARED = RANDOM | QUANTIZERS | {"DequantizeLinear", "Dropout"}
_MOST_COMPARED = 1 << 16
_NEUTRAL = {"Mul": 1, "Div": 1, "Sub": 0}


def simplify(model: ir.Model) -> None:
    is_changed = True
    while is_changed:
        is_changed = False
        for node, change in simplifications(model):
            op, is_changed = Builder(model, node), True
            op.replace(change(op))
        sort(model)


def simplifications(model: ir.Model) -> Iterator[tuple[ir.Node, Change]]:
    """Each leaves fewer nodes. It may be made before the next is asked for."""
    seen: dict[Hashable, ir.Node] = {}
    for node in list(walk(model.graph)):
        if node.graph is None or node.domain or schema(node) is None or subgraphs(node):
            continue
        if (change := _dropped(node, seen) or merged(node)) is not None:
            yield node, change


def _dropped(node: ir.Node, seen: dict[Hashable, ir.Node]) -> Change | None:
    if any(value.is_graph_output() for value in node.outputs) or node.op_type in _NEVER_SHARED:
        return None
    if _changes_nothing(node):
        return lambda op: {node.outputs[0]: op.input(0)}
    first = seen.setdefault(_computation(node), node)
    if first is node or first.graph is None:
        return None
    return lambda op: dict(zip(node.outputs, map(op, first.outputs), strict=True))


def _changes_nothing(node: ir.Node) -> bool:
    source, name = named_input(node, 0), node.op_type
    if source is None or len(node.outputs) > 1 or source.type != node.outputs[0].type:
        return False
    if name in ("Identity", "Cast"):
        return source.type is not None
    if name == "Transpose":
        return dims(source) is not None and axis_order(node) == sorted(axis_order(node))
    if not is_static(source) or dims(source) != dims(node.outputs[0]):
        return False
    if name in ("Pad", "Slice") and all(is_constant(v) for v in node.inputs[1:] if v is not None):
        setting, idle = ("pads", 0) if name == "Pad" else ("steps", 1)
        return bool(np.all(np.equal(parameter(node, setting, idle), idle)))
    if name in _NEUTRAL:
        return scalar(node.inputs[1]) == _NEUTRAL[name]
    return name in _SAME_IF_SAME_SHAPE


def _computation(node: ir.Node) -> Hashable:
    """Equal for two nodes of one graph that give the same results."""
    settings = tuple(
        ir.serde.serialize_attribute(node.attributes[name]).SerializeToString()
        for name in sorted(node.attributes)
    )
    made = tuple(bool(value.name) for value in node.outputs)
    return node.graph, node.op_type, settings, made, *map(_operand, node.inputs)


def _operand(value: ir.Value | None) -> Hashable:
    tensor = None if value is None else stored(value)
    if tensor is None or tensor.dtype == ir.DataType.STRING or tensor.nbytes > _MOST_COMPARED:
        return value
    return tensor.dtype, tensor.shape.numpy(), tensor.tobytes()
