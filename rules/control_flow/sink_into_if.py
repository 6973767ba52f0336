from collections.abc import Iterable
from itertools import chain

import onnx_ir as ir

from onnxfix.graph import Builder, Expr, dims, with_inner
from onnxfix.graph.editing.copying import Copier
from onnxfix.graph.editing.order import dependents
from onnxfix.graph.operators.branches import is_container, ranks_differ, result_pairs, sizes_differ
from onnxfix.rewrite import Context, Declined, Lowering

from ._branches import rebuilt_if

MAX_NODES = 256
_ADVICE = "make both branches agree, or export once for each value of the condition"


class SinkIntoIf(Lowering):
    """Move the nodes after an If into both branches, until the branches return the same rank.

    TensorRT needs each output of an If to be a tensor of one rank. Often the difference is gone a
    few nodes later, after a reduction or a Reshape, and a sequence is soon indexed or concatenated.
    Up to 256 nodes are moved.
    """

    name = "sink-into-if"
    operators = ("If",)
    limits = ("if-ranks", "carried-sequence")
    example = """
        g (float[3,4] x, bool flag) => (float y) <int64[1] flat = {-1}> {
            chosen = If(flag) <
                then_branch = a () => (float[12] p) { p = Reshape(x, flat) },
                else_branch = b () => (float[3,4] q) { q = Neg(x) }>
            y = ReduceSum<keepdims = 0>(chosen)
        }
    """
    near_miss = """
        g (float[3,4] x, bool flag) => (float y) {
            chosen = If(flag) <
                then_branch = a () => (float[3,4] p) { p = Abs(x) },
                else_branch = b () => (float[3,4] q) { q = Neg(x) }>
            y = ReduceSum<keepdims = 0>(chosen)
        }
    """

    def fix(self, node: ir.Node, op: Builder, context: Context) -> dict[ir.Value, Expr]:
        moved = _nodes_to_move(node, Builder(context.model, node))
        inside = {node, *(inner for outer in moved for inner in with_inner(outer))}
        leaving = [
            value
            for source in reversed([node, *moved])  # the new If goes where the last of them is
            for value in source.outputs
            if value.is_graph_output() or not inside.issuperset(value.consumers())
        ]

        def extended(branch: ir.Graph) -> list[Expr]:
            copier = Copier(op)
            copier.bound.update(zip(node.outputs, copier.graph(branch, []), strict=True))
            for later in moved:
                copier.node(later)
            return [copier.required(value) for value in leaving]

        return dict(zip(leaving, rebuilt_if(op, len(leaving), extended), strict=True))


def _nodes_to_move(node: ir.Node, scratch: Builder) -> list[ir.Node]:
    """Follow each branch's results through the later nodes, for as long as the two differ."""
    pairs = dict(zip(node.outputs, result_pairs(node), strict=True))
    sides = [Copier(scratch, {v: scratch(pair[i]) for v, pair in pairs.items()}) for i in (0, 1)]
    uneven: set[ir.Value] = set()
    waiting: set[ir.Node] = set()
    followed: list[ir.Node] = []
    try:
        for later in chain([node], dependents(node, scratch.model)):
            if later is not node:
                if len(followed) == MAX_NODES:
                    raise Declined(f"the branches still differ {MAX_NODES} nodes later; {_ADVICE}")
                followed.append(later)
                for side in sides:
                    side.node(later)
            for value in later.outputs:
                if _is_uneven(value, *(side.required(value).value for side in sides)):
                    uneven.add(value)
                    waiting.update(value.consumers())
            waiting.difference_update(with_inner(later) if later is not node else ())
            if not waiting:
                break
    finally:
        scratch.discard()
    return _with_sources([each for each in followed if uneven & set(_reads(each))], followed)


def _is_uneven(value: ir.Value, first: ir.Value, second: ir.Value) -> bool:
    refused = is_container(first) or ranks_differ(first, second)
    refused = refused or (dims(first) is None) != (dims(second) is None)
    if value.is_graph_output():
        if refused:
            raise Declined(f"the difference reaches the output {value.name!r}; {_ADVICE}")
        return False
    # A shape of another length would bring the difference in rank back.
    return refused or (sizes_differ(first, second) and first.dtype == ir.DataType.INT64)


def _with_sources(needed: list[ir.Node], candidates: list[ir.Node]) -> list[ir.Node]:
    """`needed`, and the candidates between the If and them, in order."""
    kept = set(needed)
    for node in reversed(candidates):
        if node in kept:
            kept.update(filter(None, (value.producer() for value in _reads(node))))
    if not needed:
        raise Declined("nothing reads the outputs that differ")
    return [node for node in candidates if node in kept]


def _reads(node: ir.Node) -> Iterable[ir.Value]:
    return (value for each in with_inner(node) for value in each.inputs if value is not None)
