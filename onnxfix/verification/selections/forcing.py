"""Makes the original take its decisions on values that are fed to it.

Only the decisions read them. Whatever is selected still comes from the original's own tensors, so
its results differ from a candidate's by all the rounding from the inputs on.
"""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from onnxfix.graph import (
    Array,
    Builder,
    attribute,
    constant,
    dims,
    is_constant,
    is_used,
    operator,
    opset_of,
    subgraphs,
    with_inner,
)
from onnxfix.graph.editing.edit import take_over
from onnxfix.graph.traits import COMPARISONS
from onnxfix.runtime.inputs.samples import Tensors
from onnxfix.runtime.simulation.rounding import bare_node
from onnxfix.verification.selections.decisions import Decision, suppression_in
from onnxfix.verification.selections.suppression import Margins, suppression_fault
from onnxfix.verification.selections.ties import with_ties_broken

_FIRST_OPSET_WITH_GATHER_ELEMENTS = 11
_OPERANDS_OF_NMS = 5
OPERAND = "onnxfix/operand/"


@dataclass(frozen=True)
class Forcing:
    decisions: Sequence[Decision]
    narrow: Mapping[str, ir.DataType]
    """A comparison that the candidate makes in 16 bits has its threshold rounded likewise."""
    shown: Collection[str]
    """The tensors that the candidate shows."""

    def edit(self, model: ir.Model, everywhere: bool = False) -> None:
        """Each cut also becomes an output. `everywhere` feeds all its readers."""
        nodes = {node.outputs[0].name: node for node in model.graph}
        values = {value.name: value for node in model.graph for value in node.outputs}
        fed: dict[ir.Value, ir.Value] = {}
        for decision in self.decisions:
            node = nodes[decision.result]
            for cut in decision.cuts:
                fed[values[cut]] = _feed(model, node, values[cut], _input_name(decision, cut))
            if operator(node) in COMPARISONS and decision.result in self.narrow:
                _round_threshold(model, node, self.narrow[decision.result])
        for decision in self._suppressions:
            _feed_choice(model, nodes[decision.result], decision)
        if everywhere:
            for own, forced in fed.items():
                for reader, position in list(own.uses()):
                    reader.replace_input_with(position, forced)
            return
        for decision in reversed(self.decisions):  # one TopK may read another's values
            if operator(node := nodes[decision.result]) == "TopK":
                _gather_own_values(model, node, values[decision.cuts[0]])

    def feeds(self, probed: Tensors, may_break_ties: bool) -> Tensors:
        """In FP64, which a measurement of noise leaves as it is, unless the decision is opaque."""
        feeds = {}
        for decision in self.decisions:
            choice = probed.get(decision.choice or "") if may_break_ties else None
            for cut in decision.cuts:
                array = probed[cut]
                if choice is not None and decision.suppression is None:
                    array = with_ties_broken(decision.node, array, choice)
                is_held = decision not in self.opaque or array.dtype == np.float64
                feeds[_input_name(decision, cut)] = array.astype(
                    np.float64 if is_held else np.float32
                )
        for decision in self._suppressions:
            feeds[_input_name(decision, "choice")] = _as_rows(probed[decision.choice or ""])
        return feeds

    def unfair_choices(
        self, feeds: Tensors, results: Tensors, margins: Margins
    ) -> Iterator[tuple[Decision, str]]:
        """The suppressions that could not have kept the boxes which were fed for them."""
        for decision in self._suppressions:
            operands = [results.get(_operand_name(decision, n)) for n in range(_OPERANDS_OF_NMS)]
            if operands[0] is None or operands[0].ndim != 3:
                continue  # its branch did not run
            assert decision.suppression is not None
            is_centred = bool(attribute(decision.suppression, "center_point_box"))
            kept = feeds[_input_name(decision, "choice")]
            if fault := suppression_fault(operands, is_centred, kept, margins):
                yield decision, fault

    @property
    def opaque(self) -> list[Decision]:
        """Those that compute from their cuts and then decide, so that a last bit may tip them."""
        return [d for d in self.decisions if subgraphs(d.node) and d not in self._suppressions]

    @property
    def _suppressions(self) -> list[Decision]:
        return [d for d in self.decisions if d.suppression is not None and d.choice in self.shown]


def _input_name(decision: Decision, cut: str) -> str:
    return f"onnxfix/forced/{decision.result}/{cut}"


def _operand_name(decision: Decision, position: int) -> str:
    return f"{OPERAND}{decision.result}/{position}"


def _as_rows(choice: Array) -> Array:
    """An If returns only the boxes' indices."""
    return np.pad(choice[:, None], ((0, 0), (2, 0))) if choice.ndim == 1 else choice


def _add_input(
    model: ir.Model, name: str, dtype: ir.DataType, shape: Sequence[int | None] | None
) -> ir.Value:
    """Without its shape, onnxruntime's own inference may refuse the model."""
    value = ir.Value(name=name, type=ir.TensorType(dtype))
    value.shape = None if shape is None else ir.Shape(shape)
    model.graph.inputs.append(value)
    return value


def _feed(model: ir.Model, node: ir.Node, own: ir.Value, name: str) -> ir.Value:
    forced = _add_input(model, name, own.dtype or ir.DataType.FLOAT, dims(own))
    readers = set(with_inner(node))
    for reader, position in list(own.uses()):
        if reader in readers:
            reader.replace_input_with(position, forced)
    if not own.is_graph_output():
        model.graph.outputs.append(own)
    return forced


def _feed_choice(model: ir.Model, node: ir.Node, decision: Decision) -> None:
    """The suppression returns what is fed, and its operands become outputs."""
    suppression = suppression_in(node)
    assert suppression is not None
    for position, operand in enumerate(suppression.inputs):
        if operand is not None:
            copy = bare_node(model, "Identity", operand)
            copy.outputs[0].dtype = ir.DataType.INT64 if position == 2 else ir.DataType.FLOAT
            suppression.prepend(copy)
            shown = copy.outputs[0] if suppression is node else _hoist(model, node, copy)
            shown.name = _operand_name(decision, position)
            model.graph.outputs.append(shown)
    kept = _add_input(model, _input_name(decision, "choice"), ir.DataType.INT64, (None, 3))
    suppression.op_type = "Identity"
    suppression.attributes.clear()
    suppression.resize_inputs(1)
    suppression.replace_input_with(0, kept)


def _hoist(model: ir.Model, branching: ir.Node, inner: ir.Node) -> ir.Value:
    """A new result of an If: that of `inner`, or an empty vector from the other branch."""
    (value,) = inner.outputs
    assert value.dtype is not None
    for branch in subgraphs(branching):
        source = inner
        if branch is not inner.graph:
            empty = ir.Tensor(np.zeros(0, value.dtype.numpy()))
            branch.append(source := bare_node(model, "Constant", value=empty))
            source.outputs[0].dtype = value.dtype
        branch.outputs.append(source.outputs[0])
    branching.resize_outputs(len(branching.outputs) + 1)
    branching.outputs[-1].dtype = value.dtype
    return branching.outputs[-1]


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
