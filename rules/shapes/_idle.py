"""Nodes that do nothing once shapes are static, or that repeat another."""

from collections.abc import Hashable, Iterator

import numpy as np
import onnx_ir as ir

from onnxfix.graph import (
    Builder,
    attribute,
    constant,
    dims,
    named_input,
    opset_of,
    producer,
    scalar,
    schema,
    stored,
    subgraphs,
    walk,
)
from onnxfix.graph.traits import QUANTIZERS, RANDOM, VIEWS

_SAME_IF_SAME_SHAPE = VIEWS | {"Concat", "Expand", "Split", "Tile"}
_NEVER_MERGED = RANDOM | QUANTIZERS | {"DequantizeLinear", "Dropout"}
_MOST_COMPARED = 1 << 16
_NEUTRAL = {"Mul": 1, "Div": 1, "Sub": 0}


def drop_idle_nodes(model: ir.Model) -> None:
    for node, same in idle_nodes(model):
        op = Builder(model, node)
        if same is not None:
            op.replace(dict(zip(node.outputs, map(op, same), strict=True)))
        elif node.op_type == "Transpose":
            first = node.inputs[0].producer()  # type: ignore[union-attr]
            order = [_order(first)[axis] for axis in _order(node)]  # type: ignore[arg-type]
            op.replace({node.outputs[0]: op(first.inputs[0]).transpose(order)})  # type: ignore[union-attr]
        else:
            source, shape = op(node.inputs[0].producer().inputs[0]), dims(node.outputs[0])  # type: ignore[union-attr]
            is_back = dims(source.value) == shape
            op.replace(
                {node.outputs[0]: source if is_back else op.Reshape(source, list(shape or ()))}
            )


def idle_nodes(model: ir.Model) -> Iterator[tuple[ir.Node, list[ir.Value] | None]]:
    """Each with the values that equal its results, or None if it merges with the node before it."""
    seen: dict[Hashable, ir.Node] = {}
    for node in list(walk(model.graph)):
        if node.graph is None or node.domain or schema(node) is None or subgraphs(node):
            continue
        if _merges(node) and opset_of(model) >= 5:
            yield node, None
        elif any(value.is_graph_output() for value in node.outputs):
            continue
        elif _changes_nothing(node):
            yield node, [node.inputs[0]]  # type: ignore[list-item]
        elif node.op_type not in _NEVER_MERGED:
            first = seen.setdefault(_computation(node), node)
            if first is not node and first.graph is not None:
                yield node, list(first.outputs)


def _changes_nothing(node: ir.Node) -> bool:
    source, name = named_input(node, 0), node.op_type
    if source is None or len(node.outputs) > 1 or source.type != node.outputs[0].type:
        return False
    if name in ("Identity", "Cast"):
        return source.type is not None
    if name == "Transpose":
        return dims(source) is not None and _order(node) == sorted(_order(node))
    if not _is_static(source) or dims(source) != dims(node.outputs[0]):
        return False
    if name == "Slice":
        steps = named_input(node, "steps")
        return steps is None or bool(np.all(constant(steps) == 1))
    if name == "Pad":
        pads = named_input(node, "pads")
        return bool(
            np.all(np.asarray(attribute(node, "pads") if pads is None else constant(pads)) == 0)
        )
    if name in _NEUTRAL:
        return scalar(node.inputs[1]) == _NEUTRAL[name]
    return name in _SAME_IF_SAME_SHAPE


def _merges(node: ir.Node) -> bool:
    source = named_input(node, 0)
    if source is None or len(source.uses()) > 1 or source.is_graph_output():
        return False
    if node.op_type == "Transpose":
        return producer(source, "Transpose") is not None and dims(source) is not None
    is_view = node.op_type in VIEWS - {"Identity"} and producer(source, *VIEWS) is not None
    return is_view and _is_static(node.outputs[0])


def _order(node: ir.Node) -> list[int]:
    return attribute(node, "perm") or list(range(len(dims(node.inputs[0]) or ())))[::-1]


def _is_static(value: ir.Value) -> bool:
    shape = dims(value)
    return shape is not None and all(shape)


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
