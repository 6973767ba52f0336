"""Makes a candidate show the tensors that the original's decisions are taken on."""

from collections.abc import Mapping, Sequence

import onnx_ir as ir

from onnxfix.graph import HALVES
from onnxfix.runtime.inputs.samples import Tensors
from onnxfix.runtime.simulation.rounding import bare_node
from onnxfix.verification.selections.decisions import Decision

_SCALED = "/scaled"


class Probing:
    """It adds outputs to `model`. `names` gives the original's name for renamed outputs."""

    def __init__(
        self, model: ir.Model, names: Mapping[str, str], decisions: Sequence[Decision]
    ) -> None:
        self._model = model
        self._values = {
            names.get(value.name, value.name): value
            for node in model.graph
            for value in node.outputs
            if value.name and isinstance(value.type, ir.TensorType)
        }
        self._probes: dict[str, str] = {}
        self.scaled: set[str] = set()
        """The cuts that mixed precision holds divided by a power of two."""
        self.decisions = [decision for decision in decisions if self._show(decision)]
        """Those of which the candidate still has every cut."""
        self.narrow = {
            decision.result: operand.dtype
            for decision in self.decisions
            if (twin := self._twin(decision)) and (operand := twin.inputs[0])
            if operand.dtype is not None and operand.dtype in HALVES
        }
        """The type of each decision that the candidate takes in 16 bits."""

    @property
    def shown(self) -> set[str]:
        return set(self._probes)

    def read(self, outputs: Tensors) -> Tensors:
        """The cuts and the choices, by the original's names."""
        return {name: outputs[probe] for name, probe in self._probes.items() if probe in outputs}

    def _show(self, decision: Decision) -> bool:
        found = {cut: value for cut in decision.cuts if (value := self._find(cut, decision))}
        if len(found) < len(decision.cuts):
            return False
        if decision.choice in self._values:
            found[decision.choice] = self._values[decision.choice]
        for name in (name for name in found if name not in self._probes):
            self._probes[name] = self._export(found[name])
        return True

    def _find(self, cut: str, decision: Decision) -> ir.Value | None:
        """By its name, or else by its place at the same node."""
        value = self._values.get(cut)
        if value is None and (value := self._values.get(cut + _SCALED)) is not None:
            self.scaled.add(cut)
        if value is None and (twin := self._twin(decision)) is not None:
            pairs = zip(decision.node.inputs, twin.inputs, strict=False)
            value = next((new for old, new in pairs if old is not None and old.name == cut), None)
        if value is None or value.producer() is None or value.dtype is None:
            return None
        return value if value.dtype.is_floating_point() else None

    def _twin(self, decision: Decision) -> ir.Node | None:
        node = value.producer() if (value := self._values.get(decision.result)) else None
        return node if node is not None and node.op_type == decision.node.op_type else None

    def _export(self, value: ir.Value) -> str:
        if value.dtype == ir.DataType.BFLOAT16:  # an engine's cannot be read back
            cast = bare_node(self._model, "Cast", value, to=int(ir.DataType.FLOAT))
            self._model.graph.append(cast)
            cast.outputs[0].dtype, cast.outputs[0].shape = ir.DataType.FLOAT, value.shape
            value = cast.outputs[0]
        if not value.is_graph_output():
            self._model.graph.outputs.append(value)
        return value.name or ""
