"""Changing the type of a graph's or node's own input or output, with a Cast beside it."""

import onnx_ir as ir

from onnxfix.graph import opset_of
from onnxfix.graph.editing.edit import take_over
from onnxfix.graph.names import names_of
from onnxfix.graph.proto.serialize import DECLARED

from .carriers import CARRIERS, mark_lossless


def make_cast(model: ir.Model, value: ir.Value, dtype: ir.DataType) -> ir.Node:
    """A Cast of `value` that is in no graph yet."""
    names, stem = names_of(model), f"{value.name}/Cast"
    result = ir.Value(name=names.values.fresh(stem), type=ir.TensorType(dtype), shape=value.shape)
    return ir.Node(
        "",
        "Cast",
        [value],
        [ir.AttrInt64("to", dtype)],
        outputs=[result],
        version=opset_of(model),
        name=names.nodes.fresh(stem),
    )


def prepend(graph: ir.Graph, node: ir.Node) -> None:
    if len(graph):
        graph.insert_before(graph[0], node)
    else:
        graph.append(node)


def widen_source(model: ir.Model, value: ir.Value) -> None:
    """Give a graph's input or a node's output its carrier type. Its readers keep the old one."""
    assert value.dtype is not None
    mark_lossless(retype_source(model, value, CARRIERS[value.dtype]))


def retype_source(model: ir.Model, value: ir.Value, dtype: ir.DataType) -> ir.Value:
    """Give `value` another type. Returns its Cast to the old one, which its readers now take."""
    graph, source = value.graph, value.producer()
    assert isinstance(graph, ir.Graph) and value.dtype is not None
    cast = make_cast(model, value, value.dtype)
    if source is None:
        prepend(graph, cast)
        for node, position in tuple(value.uses()):
            node.replace_input_with(position, cast.outputs[0])
    else:
        graph.insert_after(source, cast)
        take_over(value, cast.outputs[0])
    cast.replace_input_with(0, value)
    value.type = ir.TensorType(dtype)
    value.meta.pop(DECLARED, None)
    return cast.outputs[0]


def widen_output(model: ir.Model, graph: ir.Graph, position: int) -> ir.Value:
    """Make a graph return one output in its carrier type."""
    value = graph.outputs[position]
    assert value.dtype is not None
    graph.append(cast := make_cast(model, value, CARRIERS[value.dtype]))
    graph.outputs[position] = cast.outputs[0]
    return cast.outputs[0]


def needs_carrier(value: ir.Value | None) -> bool:
    return value is not None and isinstance(value.type, ir.TensorType) and value.dtype in CARRIERS
