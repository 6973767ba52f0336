"""Finds the nodes at which the least change in a computed float can change the results."""

from collections import defaultdict
from dataclasses import dataclass

import onnx_ir as ir

from onnxfix.graph import attribute, operator, runtime_inputs, with_inner
from onnxfix.graph.traits import (
    COMPARISONS,
    CONTROL_FLOW,
    PRODUCTS,
    RECURRENT,
    ROUNDINGS,
    SIZE_READERS,
)

RANKINGS = {"ArgMax": (0, 0), "ArgMin": (0, 0), "NonMaxSuppression": (1, 0), "TopK": (0, 1)}
"""The position of the input that holds the scores, and of the output that holds the choice."""
_STEPS = COMPARISONS | ROUNDINGS | {"Hardmax", "NonZero", "Sign", *RANKINGS}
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
        positions = RANKINGS.get(operator(self.node))
        return None if positions is None else self.node.outputs[positions[1]].name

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
