"""Replaces an If with one of its branches."""

import onnx_ir as ir

from onnxfix.graph import Builder, Expr


def inline_branch(node: ir.Node, branch: ir.Graph, op: Builder) -> list[Expr]:
    """Move the branch's nodes, names and all, ahead of the If, and return its results."""
    graph, results, nodes = node.graph, list(branch.outputs), list(branch)
    assert graph is not None
    branch.outputs.clear()
    for name in list(branch.initializers):
        graph.register_initializer(branch.initializers.pop(name))
    branch.remove(nodes)
    graph.insert_before(node, nodes)
    return [op(value) for value in results]
