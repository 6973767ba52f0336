"""Finds the regions whose rounding accounts for most of the error.

One session serves every trial: an extra input switches each node's rounding on or off.
"""

import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from onnxfix.graph import is_constant, walk
from onnxfix.graph.editing.edit import take_over
from onnxfix.graph.traits import NORMS
from onnxfix.precision.operators import HEAVY, data_inputs, float_outputs
from onnxfix.precision.plan import Plan
from onnxfix.progress import announce
from onnxfix.runtime.cpu import Session
from onnxfix.runtime.inputs.samples import Tensors
from onnxfix.runtime.simulation.rounding import bare_node, round_trip
from onnxfix.verification.compare import differences, worst

_SWITCHES = "onnxfix/switches"
_FIRST_REGIONS = 8
_SPLITS = 12
_HEAVY_COST = 8
_RETRIED = 4
_SAMPLES_TRIED = 4


@dataclass(frozen=True)
class Region:
    nodes: list[ir.Node]
    error: float
    """With rounding in these nodes alone."""

    @property
    def cost(self) -> int:
        """Products take the most time in FP32."""
        return sum(_HEAVY_COST if node.op_type in HEAVY else 1 for node in self.nodes)

    @property
    def worth(self) -> float:
        """Independent errors add in squares."""
        return self.error**2 / self.cost


def regions_to_promote(
    plan: Plan, open_session: Callable[..., Session], samples: Sequence[Tensors], keep: float
) -> list[Region]:
    """The cheapest regions found without which at most the share `keep` of the error remains."""
    session = open_session(edit=lambda model: _add_switches(model, plan))
    trials = _Trials(list(plan.narrow), session, samples)
    goal = keep * min(trials.error(plan.narrow), 1)
    regions = [trials.region(nodes) for nodes in _first_regions(list(plan.narrow))]
    for _ in range(_SPLITS):
        divisible = [region for region in regions if len(region.nodes) > 1]
        largest = max(divisible, key=lambda region: region.error, default=None)
        if largest is None or largest.error < goal / 4:
            break
        middle = len(largest.nodes) // 2
        regions.remove(largest)
        regions += map(trials.region, (largest.nodes[:middle], largest.nodes[middle:]))
    regions.sort(key=lambda region: region.worth, reverse=True)

    def suffices(promoted: Sequence[Region]) -> bool:
        rest = (region for region in regions if region not in promoted)
        return trials.error([node for region in rest for node in region.nodes]) <= goal

    too_few, enough = 0, len(regions)
    while enough - too_few > 1:
        count = (too_few + enough) // 2
        if suffices(regions[:count]):
            enough = count
        else:
            too_few = count
    chosen = regions[:enough]
    for region in sorted(chosen[:-1], key=lambda region: region.cost, reverse=True)[:_RETRIED]:
        if suffices(fewer := [other for other in chosen if other is not region]):
            chosen = fewer
    session.discard()
    return chosen


class _Trials:
    """Runs with some regions rounded, on the sample with the largest error."""

    def __init__(self, nodes: list[ir.Node], session: Session, samples: Sequence[Tensors]) -> None:
        self._nodes, self._session = nodes, session
        cases = ((feeds, self._run(feeds, ())) for feeds in samples[:_SAMPLES_TRIED])
        self._case = max(cases, key=lambda case: self._error(case, nodes))

    def region(self, nodes: list[ir.Node]) -> Region:
        announce(f"measuring the error of {len(nodes)} node(s)")
        return Region(nodes, self.error(nodes))

    def error(self, rounding: Collection[ir.Node]) -> float:
        return self._error(self._case, rounding)

    def _error(self, case: tuple[Tensors, Tensors], rounding: Collection[ir.Node]) -> float:
        feeds, exact = case
        return worst(differences([exact], [self._run(feeds, rounding)])).error

    def _run(self, feeds: Tensors, rounding: Collection[ir.Node]) -> Tensors:
        chosen = set(rounding)
        return self._session.run({**feeds, _SWITCHES: np.array([n in chosen for n in self._nodes])})


def _first_regions(nodes: list[ir.Node]) -> list[list[ir.Node]]:
    """The residual stream, which is cheap in FP32 only as a whole, and runs of the other nodes."""
    sums = {node for node in nodes if _is_residual_sum(node)}
    stream = [n for n in nodes if n in sums or (n.op_type in NORMS and sums & {*n.predecessors()})]
    in_stream = set(stream)
    others = [node for node in nodes if node not in in_stream]
    length = math.ceil(len(others) / _FIRST_REGIONS) or 1
    runs = [others[start : start + length] for start in range(0, len(others), length)]
    return [stream, *runs] if stream else runs


def _is_residual_sum(node: ir.Node) -> bool:
    operands = data_inputs(node).values()
    if node.op_type != "Add" or any(map(is_constant, operands)):
        return False
    feeds_softmax = any(reader.op_type == "Softmax" for reader in node.successors())
    return not feeds_softmax and any(len(value.consumers()) > 1 for value in operands)


def _add_switches(model: ir.Model, plan: Plan) -> None:
    """`model` is a copy of the one that was planned."""
    switches = ir.Value(
        name=_SWITCHES, type=ir.TensorType(ir.DataType.BOOL), shape=ir.Shape([None])
    )
    model.graph.inputs.append(switches)
    copies = {node.outputs[0].name: node for node in walk(model.graph)}
    for index, (original, shifts) in enumerate(plan.narrow.items()):
        if (node := copies.get(original.outputs[0].name)) is None or node.graph is None:
            continue
        position = bare_node(model, "Constant", value=ir.Tensor(np.array(index, np.int64)))
        switch = bare_node(model, "Gather", switches, position.outputs[0])
        node.graph.insert_before(node, [position, switch])
        for i, value in data_inputs(node).items():
            if (original, i) not in plan.clamps:
                made = _switched(
                    model, value, switch.outputs[0], plan.dtype, shifts.inputs.get(i, 0)
                )
                node.graph.insert_before(node, made)
                node.replace_input_with(i, made[-1].outputs[0])
        for value in float_outputs(node):
            made = _switched(model, value, switch.outputs[0], plan.dtype, shifts.output)
            reads = [(n, i) for n in made for i, source in enumerate(n.inputs) if source is value]
            node.graph.insert_after(node, made)
            take_over(value, made[-1].outputs[0])
            for reader, i in reads:
                reader.replace_input_with(i, value)


def _switched(
    model: ir.Model, value: ir.Value, switch: ir.Value, dtype: ir.DataType, shift: int
) -> list[ir.Node]:
    nodes = []
    if shift:
        factor = bare_node(model, "Constant", value=ir.Tensor(np.array(2.0**shift, np.float32)))
        nodes += [factor, bare_node(model, "Div", value, factor.outputs[0])]
    nodes += round_trip(model, nodes[-1].outputs[0] if shift else value, dtype)
    if shift:
        nodes.append(bare_node(model, "Mul", nodes[-1].outputs[0], factor.outputs[0]))
    return [*nodes, bare_node(model, "Where", switch, nodes[-1].outputs[0], value)]
