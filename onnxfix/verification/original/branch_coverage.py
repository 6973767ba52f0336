"""Which branches of its Ifs a model takes, and what their conditions are made of."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from onnxfix.graph import is_constant, label, operator, scalar, subgraphs, walk
from onnxfix.graph.operators.branches import branches
from onnxfix.graph.values import is_model_input, runtime_inputs
from onnxfix.runtime.inputs.samples import Tensors
from onnxfix.runtime.simulation.probes import PEAKS, Probes
from onnxfix.runtime.simulation.rounding import bare_node, widen

_MOST_THRESHOLDS = 6


@dataclass(frozen=True)
class Branch:
    result: str
    """The If's first output, which is the same in every copy of the model."""
    side: int
    node: str

    def __str__(self) -> str:
        return f"the {('then', 'else')[self.side]} branch of {self.node!r}"


class BranchCoverage:
    """Pass `instrument` to a session as its edit, and each of its results to `taken`."""

    def __init__(self, model: ir.Model) -> None:
        self._model = model
        self._ifs = {node.outputs[0].name: node for node in _live_ifs(model.graph)}
        self.branches = [_branch(node, side) for node in self._ifs.values() for side in (0, 1)]
        self._measured: list[Branch] = []

    def instrument(self, model: ir.Model) -> None:
        widen(model)
        markers = {}
        for node in [n for n in walk(model.graph) if n.outputs[0].name in self._ifs]:
            for side, graph in enumerate(branches(node)):
                marker = bare_node(model, "Constant", value=ir.Tensor(np.ones(1, np.float32)))
                graph.append(marker)
                markers[marker.outputs[0]] = _branch(node, side)
        self._measured = [markers[value] for value in Probes(model).add_peaks(markers)]

    def taken(self, outputs: Tensors) -> set[Branch]:
        ran = outputs[PEAKS].tolist() if self._measured else []
        return {branch for branch, marker in zip(self._measured, ran, strict=True) if marker}

    def conditions(self, missed: Iterable[Branch]) -> tuple[list[float], set[str | None]]:
        """The numbers in the conditions of these branches, and the inputs that they test."""
        values = list(dict.fromkeys(self._ifs[branch.result].inputs[0] for branch in missed))
        seen, thresholds, tested = set(values), [], set()
        for value in values:  # it grows, so that the nearest numbers come first
            node = value.producer() if value else None
            if value is None or (node is not None and node.op_type in ("Shape", "Size")):
                continue
            if is_constant(value):
                thresholds.append(scalar(value))
            elif is_model_input(value):
                tested.add(value.name)
            elif node is None or subgraphs(node):  # any input may reach it through a subgraph
                tested.update(other.name for other in runtime_inputs(self._model))
            else:
                values += [source for source in node.inputs if source not in seen]
                seen.update(node.inputs)
        numbers = (t for t in thresholds if isinstance(t, int | float) and np.isfinite(t))
        return list(dict.fromkeys(numbers))[:_MOST_THRESHOLDS], tested


def _branch(node: ir.Node, side: int) -> Branch:
    return Branch(node.outputs[0].name or "", side, label(node))


def _live_ifs(graph: ir.Graph) -> list[ir.Node]:
    """Those whose condition is only known at run time, outside branches that can never run."""
    found = []
    for node in graph:
        bodies = subgraphs(node)
        if operator(node) == "If" and (truth := scalar(node.inputs[0])) is not None:
            bodies = [branches(node)[not truth]]
        elif operator(node) == "If":
            found.append(node)
        found += (inner for body in bodies for inner in _live_ifs(body))
    return found
