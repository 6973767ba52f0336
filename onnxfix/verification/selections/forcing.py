"""Makes the original take its decisions on values that are fed to it.

Only the decisions read them. Whatever is selected still comes from the original's own tensors, so
its results differ from a candidate's by all the rounding from the inputs on.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from onnxfix.graph import (
    Builder,
    attribute,
    constant,
    is_constant,
    is_used,
    operator,
    opset_of,
    with_inner,
)
from onnxfix.graph.editing.edit import take_over
from onnxfix.graph.traits import COMPARISONS
from onnxfix.runtime.inputs.samples import Tensors
from onnxfix.verification.selections.decisions import RANKINGS, Decision
from onnxfix.verification.selections.ties import with_ties_broken

_FIRST_OPSET_WITH_GATHER_ELEMENTS = 11


@dataclass(frozen=True)
class Forcing:
    decisions: Sequence[Decision]
    narrow: Mapping[str, ir.DataType]
    """A comparison that the candidate makes in 16 bits has its threshold rounded likewise."""

    def edit(self, model: ir.Model) -> None:
        """Each cut also becomes an output."""
        nodes = {node.outputs[0].name: node for node in model.graph}
        values = {value.name: value for node in model.graph for value in node.outputs}
        for decision in self.decisions:
            node = nodes[decision.result]
            for cut in decision.cuts:
                _feed(model, node, values[cut], _input_name(decision, cut))
            if operator(node) in COMPARISONS and decision.result in self.narrow:
                _round_threshold(model, node, self.narrow[decision.result])
        for decision in reversed(self.decisions):  # one TopK may read another's values
            if operator(node := nodes[decision.result]) == "TopK":
                _gather_own_values(model, node, values[decision.cuts[0]])

    def feeds(self, probed: Tensors, may_break_ties: bool) -> Tensors:
        """In FP64, which a measurement of noise leaves as it is."""
        feeds = {}
        for decision in self.decisions:
            node, choice = decision.node, probed.get(decision.choice or "")
            scores = node.inputs[RANKINGS[node.op_type][0]] if decision.choice else None
            for cut in decision.cuts:
                array = probed[cut]
                if may_break_ties and choice is not None and scores and scores.name == cut:
                    array = with_ties_broken(node, array, choice)
                feeds[_input_name(decision, cut)] = array.astype(np.float64)
        return feeds


def _input_name(decision: Decision, cut: str) -> str:
    return f"onnxfix/forced/{decision.result}/{cut}"


def _feed(model: ir.Model, node: ir.Node, own: ir.Value, name: str) -> None:
    forced = ir.Value(name=name, type=ir.TensorType(own.dtype or ir.DataType.FLOAT))
    model.graph.inputs.append(forced)
    readers = set(with_inner(node))
    for reader, position in list(own.uses()):
        if reader in readers:
            reader.replace_input_with(position, forced)
    if not own.is_graph_output():
        model.graph.outputs.append(own)


def _round_threshold(model: ir.Model, node: ir.Node, dtype: ir.DataType) -> None:
    op = Builder(model, node)
    for position, value in enumerate(node.inputs):
        if is_constant(value) and (array := constant(value)) is not None:
            with np.errstate(over="ignore"):
                rounded = array.astype(dtype.numpy()).astype(array.dtype)
            node.replace_input_with(position, op.constant(rounded).value)
    op.insert_before(node)


def _gather_own_values(model: ir.Model, node: ir.Node, scores: ir.Value) -> None:
    largest, indices = node.outputs
    if is_used(largest) and indices.name and opset_of(model) >= _FIRST_OPSET_WITH_GATHER_ELEMENTS:
        op = Builder(model, node)
        (own,) = op.call("GatherElements", scores, indices, axis=attribute(node, "axis", -1))
        op.insert_before(node)
        gather = own.value.producer()
        assert gather is not None
        model.graph.insert_after(node, gather)
        take_over(largest, own.value)
