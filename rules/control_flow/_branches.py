"""Replaces an If with one of its branches, or with an If of changed branches."""

from collections.abc import Callable
from functools import partial

import onnx_ir as ir

from onnxfix.graph import Builder, Expr
from onnxfix.graph.operators.branches import branches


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


def rebuilt_if(op: Builder, outputs: int, copy: Callable[[ir.Graph], list[Expr]]) -> list[Expr]:
    """An If on the same condition, whose branches compute what `copy` makes of the old ones."""
    pairs = zip(("then", "else"), branches(op.node), strict=True)
    new = {f"{name}_branch": op.subgraph([], partial(copy, old), name) for name, old in pairs}
    return op.call("If", op.input(0), outputs=outputs, **new)
