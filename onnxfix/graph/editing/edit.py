"""Changing a graph without losing names, declarations or metadata."""

from collections.abc import Iterable

import onnx_ir as ir

from onnxfix.graph.proto.serialize import DECLARED
from onnxfix.graph.scopes import all_graphs, walk, with_inner
from onnxfix.graph.values import is_used


def take_over(old: ir.Value, new: ir.Value) -> None:
    """Let `new` stand wherever `old` did, under its name and with its declaration."""
    old.name, new.name = new.name, old.name
    new.metadata_props.update(old.metadata_props)
    new.doc_string = old.doc_string
    if DECLARED in old.meta:
        new.meta[DECLARED] = old.meta.pop(DECLARED)
    new.type = new.type or old.type
    if old.shape is not None:
        new.shape = old.shape
    old.replace_all_uses_with(new, replace_graph_outputs=True)


def remove_if_dead(values: Iterable[ir.Value]) -> None:
    """Remove the nodes and weights behind `values` as far back as nothing else reads them."""
    pending = list(values)
    while pending:
        value = pending.pop()
        node = value.producer()
        if node is None:
            if value.is_initializer() and not is_used(value) and not value.is_graph_input():
                assert value.graph is not None
                del value.graph.initializers[value.name or ""]
        elif node.graph is not None and not any(map(is_used, node.outputs)):
            pending.extend(detach(node))


def detach(node: ir.Node) -> list[ir.Value]:
    """Take a node, with its subgraphs, out of its graph. Returns the values that it read."""
    read = []
    for reader in with_inner(node):
        for position, value in enumerate(reader.inputs):
            if value is not None:
                read.append(value)
                reader.replace_input_with(position, None)
        if reader.graph is not None:
            reader.graph.remove(reader)
    return read


def unused_values(graph: ir.Graph) -> list[ir.Value]:
    """One output of each node that nothing reads, and each weight that nothing reads."""
    unused = [node.outputs[0] for node in walk(graph) if not any(map(is_used, node.outputs))]
    weights = (value for scope in all_graphs(graph) for value in scope.initializers.values())
    return unused + [v for v in weights if not is_used(v) and not v.is_graph_input()]


def set_inputs(node: ir.Node, inputs: list[ir.Value | None]) -> None:
    node.resize_inputs(len(inputs))
    for position, value in enumerate(inputs):
        node.replace_input_with(position, value)
