"""Replaces an If with an If of changed branches."""

from collections.abc import Callable
from functools import partial

import onnx_ir as ir

from onnxfix.graph import Builder, Expr
from onnxfix.graph.operators.branches import branches


def rebuilt_if(op: Builder, outputs: int, copy: Callable[[ir.Graph], list[Expr]]) -> list[Expr]:
    """An If on the same condition, whose branches compute what `copy` makes of the old ones."""
    pairs = zip(("then", "else"), branches(op.node), strict=True)
    new = {f"{name}_branch": op.subgraph([], partial(copy, old), name) for name, old in pairs}
    return op.call("If", op.input(0), outputs=outputs, **new)
