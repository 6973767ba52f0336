"""Finds the nodes at which the least change in a computed float can change the results."""

from collections import defaultdict
from dataclasses import dataclass

import onnx_ir as ir

from onnxfix.graph import (
    attribute,
    dims,
    operator,
    producer,
    runtime_inputs,
    scalar,
    subgraphs,
    with_inner,
)
from onnxfix.graph.traits import (
    COMPARISONS,
    CONTROL_FLOW,
    PRODUCTS,
    RECURRENT,
    ROUNDINGS,
    SIZE_READERS,
    VIEWS,
)
from onnxfix.graph.walks import behind

_RANKINGS = {"ArgMax": 0, "ArgMin": 0, "NonMaxSuppression": 0, "TopK": 1}
"""The position of the output that holds the choice."""
_STEPS = COMPARISONS | ROUNDINGS | {"Hardmax", "NonZero", "Sign", *_RANKINGS}
_WHOLE_NUMBERS = _STEPS - {"TopK"}
_INEXACT = PRODUCTS | RECURRENT | CONTROL_FLOW


@dataclass(frozen=True)
class Decision:
    """A branch or a loop with a decision inside counts as one, with every float that it reads."""

    node: ir.Node
    cuts: tuple[str, ...]
    """The computed floats that it is taken on."""
    outputs: frozenset[str]
    """The model's outputs that depend on it."""

    @property
    def result(self) -> str:
        """It identifies the node in every copy of the model."""
        return self.node.outputs[0].name or ""

    @property
    def choice(self) -> str | None:
        """The tensor of indices, if it ranks scores."""
        position = _RANKINGS.get(operator(self.node)) if self.suppression is None else 0
        return None if position is None else self.node.outputs[position].name

    @property
    def suppression(self) -> ir.Node | None:
        return suppression_in(self.node)

    @property
    def rounds(self) -> bool:
        return operator(self.node) in ROUNDINGS or (
            operator(self.node) == "Cast" and attribute(self.node, "to") != ir.DataType.BOOL
        )

    @property
    def operators(self) -> list[str]:
        return [node.op_type for node in with_inner(self.node) if _is_step(node)]


def find_decisions(model: ir.Model) -> list[Decision]:
    """Arithmetic on sizes, indices and masks is exact, so its decisions must never differ."""
    inputs = set(runtime_inputs(model))
    variable, inexact = set(inputs), set(filter(_is_float, inputs))
    cuts: dict[ir.Node, list[str]] = {}
    for node in model.graph:
        read = _reads(node)
        if node.op_type in SIZE_READERS or variable.isdisjoint(read):
            continue
        variable.update(node.outputs)
        own = [v.name or "" for v in read if v in inexact and v not in inputs and _is_float(v)]
        if own and any(map(_is_step, with_inner(node))):
            cuts[node] = own
        rounds_off = node.domain or node.op_type in _INEXACT or not inexact.isdisjoint(read)
        if rounds_off and node.op_type not in _WHOLE_NUMBERS:
            inexact.update(filter(_may_be_float, node.outputs))
    reached = _outputs_reached(model.graph) if cuts else {}
    return [Decision(n, tuple(own), reached[n]) for n, own in cuts.items() if reached[n]]


def decided_tensors(model: ir.Model) -> set[str]:
    """The names of those in the main graph that depend on a decision."""
    nodes, found = {decision.node for decision in find_decisions(model)}, set[ir.Value]()
    for node in model.graph:
        if node in nodes or not found.isdisjoint(_reads(node)):
            found.update(node.outputs)
    return {value.name or "" for value in found}


def suppression_in(node: ir.Node) -> ir.Node | None:
    """A NonMaxSuppression, or the one whose boxes' indices an If returns, as in torchvision."""
    if operator(node) != "If":
        return node if operator(node) == "NonMaxSuppression" else None
    for branch in subgraphs(node):
        column = producer(behind(branch.outputs[0], *VIEWS), "Gather")
        found = producer(column.inputs[0], "NonMaxSuppression") if column else None
        if column is None or found is None or found.graph is not branch:
            continue
        takes_boxes = attribute(column, "axis") in (1, -1) and scalar(column.inputs[1]) in (2, -1)
        has_one_class = (dims(found.inputs[1]) or ())[:2] == (1, 1)
        if takes_boxes and has_one_class and len(dims(branch.outputs[0]) or ()) == 1:
            return found
    return None


def _is_step(node: ir.Node) -> bool:
    if not any(value is not None and _is_float(value) for value in node.inputs):
        return False
    if operator(node) == "Cast":
        return not ir.DataType(attribute(node, "to")).is_floating_point()
    return operator(node) in _STEPS


def _outputs_reached(graph: ir.Graph) -> dict[ir.Node, frozenset[str]]:
    ahead: dict[ir.Value, frozenset[str]] = defaultdict(frozenset)
    ahead.update({value: frozenset([value.name or ""]) for value in graph.outputs})
    reached = {}
    for node in reversed(graph):
        reached[node] = frozenset[str]().union(*(ahead[value] for value in node.outputs))
        for value in _reads(node):
            ahead[value] |= reached[node]
    return reached


def _reads(node: ir.Node) -> list[ir.Value]:
    read = (value for reader in with_inner(node) for value in reader.inputs if value is not None)
    return list(dict.fromkeys(read))


def _is_float(value: ir.Value) -> bool:
    return isinstance(value.type, ir.TensorType) and value.type.dtype.is_floating_point()


def _may_be_float(value: ir.Value) -> bool:
    return value.dtype is None or value.dtype.is_floating_point()
