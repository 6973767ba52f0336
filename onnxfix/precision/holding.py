"""Holds a model's decisions as exact arithmetic takes them, so that rounding flips none.

One flipped box would drown every other error. As in the verdict, the tensors that the original
decides on are then measured too.
"""

from collections.abc import Iterator, Mapping
from functools import partial

import numpy as np
import onnx_ir as ir

from onnxfix.graph import Array, is_used, operator, subgraphs
from onnxfix.runtime.inputs.samples import Tensors
from onnxfix.runtime.simulation.rounding import Chain
from onnxfix.runtime.simulation.switches import Change
from onnxfix.verification.compare import Tolerance, difference
from onnxfix.verification.selections.decisions import find_decisions
from onnxfix.verification.selections.probing import Probing
from onnxfix.verification.selections.replay import at_cut

_GIVEN, _TAKEN = "onnxfix/given/", "onnxfix/taken/"


class Holding:
    """It edits `model`, whose outputs `names` renames to those of `original`."""

    def __init__(self, model: ir.Model, original: ir.Model, names: Mapping[str, str]) -> None:
        self._model, self._outputs = model, {value.name for value in model.graph.outputs}
        self._choices = [
            value
            for decision in find_decisions(model)
            for value in decision.node.outputs
            if is_used(value) and _jumps(decision.node, value)
        ]
        self._probing = Probing(model, names, find_decisions(original))
        self._unheld: dict[str, Array] = {}
        self.has_choices = bool(self._choices)

    def changes(self) -> Iterator[tuple[ir.Node, ir.Value, Change]]:
        """Each choice becomes an output. Its change lets an input stand in for it."""
        for number, value in enumerate(self._choices):
            node, chain, graph = value.producer(), Chain(self._model), self._model.graph
            assert node is not None and value.dtype is not None
            rank = len(value.shape or ())
            shape = None if value.shape is None else ir.Shape([None] * rank)
            given = ir.Value(name=f"{_GIVEN}{number}", type=value.type, shape=shape)
            graph.inputs.append(given)
            self._unheld[f"{_GIVEN}{number}"] = np.zeros([0] * rank, value.dtype.numpy())
            taken = chain.add("Identity", value)
            taken.name, taken.type = f"{_TAKEN}{number}", value.type
            graph.extend(chain.nodes)
            graph.outputs.append(taken)
            yield node, value, partial(_instead, given)

    def feeds(self, exact: Tensors) -> Tensors:
        """One for each change: the choice of an `exact` run, or else a placeholder."""
        return {
            name: exact.get(name.replace(_GIVEN, _TAKEN), placeholder)
            for name, placeholder in self._unheld.items()
        }

    def outputs(self, results: Tensors) -> Tensors:
        """Without those that were added here."""
        added = {value.name for value in self._model.graph.outputs} - self._outputs
        return {name: array for name, array in results.items() if name not in added}

    def budget_used(self, budget: Tolerance, exact: Tensors, rounded: Tensors) -> dict[str, float]:
        """By each tensor that a decision is taken on."""
        want, got = self._probing.read(exact), self._probing.read(rounded)
        used: dict[str, float] = {}
        for decision in self._probing.decisions:
            for cut in (cut for cut in decision.cuts if cut in want):
                gap = at_cut(decision, difference(cut, want[cut], got[cut]), want, got)
                share = gap.error / min(map(budget.of, decision.outputs))
                used[cut] = max(used.get(cut, 0), share)
        return used


def _instead(given: ir.Value, chain: Chain, _: ir.Value) -> ir.Value:
    return chain.add("Identity", given)


def _jumps(node: ir.Node, value: ir.Value) -> bool:
    """Sorted scores move no more than the scores do. Nor, mostly, do the floats of a loop."""
    if not isinstance(value.type, ir.TensorType):
        return False
    is_smooth = operator(node) == "TopK" or subgraphs(node)
    return not (is_smooth and value.type.dtype.is_floating_point())
