"""A graph together with the branches and bodies that are nested in it."""

from collections.abc import Iterator

import onnx_ir as ir

from onnxfix.graph.traits import CONTROL_FLOW

_WITH_SUBGRAPHS = CONTROL_FLOW | {"SequenceMap"}
_GRAPH_ATTRIBUTES = (ir.AttributeType.GRAPH, ir.AttributeType.GRAPHS)


def subgraphs(node: ir.Node) -> list[ir.Graph]:
    """The bodies and branches that a node holds directly."""
    found: list[ir.Graph] = []
    if node.op_type not in _WITH_SUBGRAPHS and not node.domain:
        return found
    for attr in node.attributes.values():
        if attr.type in _GRAPH_ATTRIBUTES and not attr.is_ref():
            found.extend([attr.value] if attr.type == ir.AttributeType.GRAPH else attr.value)
    return found


def walk(graph: ir.Graph) -> Iterator[ir.Node]:
    """Every node in order, each followed by the nodes of its subgraphs."""
    for node in graph:
        yield node
        for subgraph in subgraphs(node):
            yield from walk(subgraph)


def with_inner(node: ir.Node) -> list[ir.Node]:
    """A node, followed by the nodes of its subgraphs."""
    return [node, *(inner for body in subgraphs(node) for inner in walk(body))]


def all_graphs(graph: ir.Graph) -> list[ir.Graph]:
    return [graph, *(subgraph for node in walk(graph) for subgraph in subgraphs(node))]


def all_values(graph: ir.Graph) -> Iterator[ir.Value]:
    for scope in all_graphs(graph):
        yield from scope.inputs
        yield from (value for value in scope.initializers.values() if not value.is_graph_input())
        for node in scope:
            yield from node.outputs
