"""Follows sizes through a graph as formulas, and records what each node demands of them.

Shape inference proves what holds at every size, and gives up where it cannot. A dry run follows
one typical size through branches and broadcasts, and can say at which others the model runs.
"""

from collections.abc import Mapping
from contextlib import suppress

import onnx_ir as ir

from onnxfix.errors import Declined
from onnxfix.graph import operator
from onnxfix.graph.dimensions import sizes_of
from onnxfix.graph.operators.branches import branches
from onnxfix.sizing.dry_run import attention, layers, moves, numbers
from onnxfix.sizing.dry_run.visit import DryRun, Shape, Tensor, Unknown, Visit
from onnxfix.sizing.formulas import Formula, Point, call, multiply

__all__ = ["DryRun", "Shape", "dry_run"]

_RULES = attention.RULES | layers.RULES | moves.RULES
_GIVING_UP = (Unknown, Declined, ArithmeticError, LookupError, TypeError, ValueError)


def dry_run(model: ir.Model, shapes: Mapping[str, Shape], typical: Point | None = None) -> DryRun:
    """`typical` has a size for each axis that `shapes` holds as a symbol."""
    run = DryRun(typical or {})
    for value in model.graph.inputs:
        if value.name is not None and value.name in shapes:
            run.tensors[value] = Tensor(tuple(shapes[value.name]))
    _walk(run, model.graph, 1, False)
    return run


def _walk(run: DryRun, graph: ir.Graph, when: Formula, is_soft: bool) -> None:
    for node in graph:
        name = operator(node)
        if name == "Constant":
            continue
        visit = Visit(run, node, when, is_soft)
        if name == "If":
            run.tensors.update(zip(node.outputs, _branch(visit), strict=False))
            continue
        shapes: list[Shape] = []
        if name in _RULES:
            with suppress(*_GIVING_UP):  # or the node is invalid
                shapes = _RULES[name](visit)
        for position, value in enumerate(node.outputs):
            shape = tuple(shapes[position]) if position < len(shapes) else _inferred(visit, value)
            run.tensors[value] = Tensor(shape)
        with suppress(*_GIVING_UP):
            run.tensors.update(zip(node.outputs, numbers.with_contents(visit), strict=False))


def _branch(visit: Visit) -> list[Tensor]:
    """Where the data decides, both branches are followed, and neither can insist."""
    run, items = visit.run, visit.tensor(0).items
    truth = items.item() if items is not None and items.size == 1 else None
    if truth is not None:
        is_then = bool(run.typical(truth))
        taken = branches(visit.node)[0 if is_then else 1]
        runs = truth if is_then else call("==", truth, 0)
        when = multiply(visit.when, runs)
        _walk(run, taken, when, visit.is_soft)
        return [run[value] for value in taken.outputs]
    for branch in branches(visit.node):
        _walk(run, branch, visit.when, True)
    pairs = zip(*(branch.outputs for branch in branches(visit.node)), strict=False)
    return [Tensor(_common(run[first].shape, run[second].shape)) for first, second in pairs]


def _common(first: Shape | None, second: Shape | None) -> Shape | None:
    if first is None or second is None or len(first) != len(second):
        return None
    return tuple(a if a == b else None for a, b in zip(first, second, strict=True))


def _inferred(visit: Visit, value: ir.Value) -> Shape | None:
    """Inference shows which of the inputs' sizes any other operator passes on."""
    if (sizes := sizes_of(value)) is None:
        return None
    known: dict[object, Formula] = {
        size: formula
        for source in visit.node.inputs
        if source is not None
        for size, formula in zip(
            sizes_of(source) or (), visit.run[source].shape or (), strict=False
        )
        if size is not None
    }
    return tuple(size if isinstance(size, int) else known.get(size) for size in sizes)
