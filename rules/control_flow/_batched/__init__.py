"""Runs all iterations of a Loop's body at once."""

from collections.abc import Iterable

import onnx_ir as ir

from onnxfix.graph import Builder, Expr, is_constant, label, operator, subgraphs
from onnxfix.graph.analysis.failures import may_fail
from onnxfix.graph.editing.copying import Copier
from onnxfix.graph.traits import RANDOM
from onnxfix.rewrite import Declined

from ..._lib import Size
from . import ragged, stacked
from .resizing import resize
from .search import search
from .step import Step
from .values import Ragged, Stacked, Value, varies


class Batch:
    """The values of a body, in the graph that holds its Loop."""

    def __init__(self, op: Builder, trips: Size, given: dict[ir.Value, Value]) -> None:
        self.op, self.trips, self.known = op, trips, given

    def run(self, nodes: Iterable[ir.Node]) -> None:
        for node in nodes:
            try:
                self.known.update(zip(node.outputs, self._results(node), strict=False))
            except Declined as reason:
                where = f"{operator(node)} node {label(node)!r}"
                raise Declined(f"{where} cannot do all iterations at once: {reason}") from None

    def rows(self, value: ir.Value, like: Expr | None = None) -> Expr:
        """A row for each iteration. A size after the first that varies is taken from `like`."""
        step = Step(self.op.node, self.op, self.trips, self.known)
        found = step.value(value)
        if like is not None and isinstance(found, Ragged):
            own = enumerate(found.sizes)
            sizes = [like.dim(axis) if axis and varies(size) else size for axis, size in own]
            found = ragged.fitted(self.op, found, sizes)
        return step.rows(found)

    def _results(self, node: ir.Node) -> list[Value]:
        step = Step(node, self.op, self.trips, self.known)
        if subgraphs(node) or node.op_type in RANDOM:
            raise Declined("it holds a subgraph or draws random numbers")
        if all(isinstance(operand, Expr) for operand in step.operands()):
            return self._once(step)
        if len(node.outputs) > 1:
            raise Declined("it has several outputs")
        result = _in_every_iteration(step)
        if isinstance(result, Ragged) and not any(map(varies, result.sizes)):
            return [Stacked(step.rows(result))]
        return [result]

    def _once(self, step: Step) -> list[Value]:
        node = step.node
        always_runs = isinstance(self.trips, int) and self.trips > 0
        if not always_runs and may_fail(node) and not is_constant(node.outputs[0]):
            raise Declined("it might fail if it ran when there are no iterations")
        inputs = filter(None, node.inputs)
        read = {v: found for v in inputs if isinstance(found := self.known.get(v), Expr)}
        copier = Copier(self.op, read)
        copier.node(node)
        return [copier.required(value) for value in node.outputs]


def _in_every_iteration(step: Step) -> Value:
    name, operands = operator(step.node), step.operands()
    match name:
        case "Identity":
            return operands[0]
        case "Shape":
            return ragged.shape(step)
        case "Resize":
            return resize(step)
        case "ArgMax" | "ArgMin" if not isinstance(operands[0], Stacked):
            return search(step)
    has_one_shape = all(isinstance(operand, Expr | Stacked) for operand in operands)
    picks_apart = name == "Gather" and all(isinstance(operand, Stacked) for operand in operands)
    picks_apart |= name == "Slice" and any(isinstance(bound, Stacked) for bound in operands[1:])
    if has_one_shape and not picks_apart and name in stacked.OPERATORS:
        return Stacked(stacked.OPERATORS[name](step))
    if name not in ragged.OPERATORS:
        raise Declined("no such form of it is known")
    return ragged.OPERATORS[name](step)
