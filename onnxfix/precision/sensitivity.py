"""Finds the regions whose rounding accounts for most of the error, in few trials.

Independent errors add in squares. So the error of each region alone predicts what any choice of
them leaves, and only the final choice has to be tried.
"""

import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import onnx_ir as ir

from onnxfix.graph import is_constant, stored
from onnxfix.graph.traits import NORMS
from onnxfix.precision.operators import HEAVY, data_inputs

Measure = Callable[[Sequence[ir.Node]], float]
"""The error with rounding in these nodes alone."""

_FIRST_REGIONS = 4
_SPLITS = 12
_HEAVY_COST = 8
# A region that costs this share of the whole is not worth the trials that would narrow it down.
_CHEAP = 0.02
# As a share of the goal. It takes a hundred such regions to fill it.
_NEGLIGIBLE = 0.1


@dataclass(frozen=True, eq=False)
class Region:
    nodes: list[ir.Node]
    error: float
    """With rounding in these nodes alone."""
    cost: float
    """Its share of what the whole model would lose in FP32, in time and in size."""

    @property
    def worth(self) -> float:
        return self.error**2 / self.cost


class Sensitivity:
    """What is known of the error that `nodes` cause on one sample."""

    def __init__(self, nodes: list[ir.Node], measure: Measure) -> None:
        self._nodes, self._measure, self._costs = nodes, measure, _costs(nodes)
        self._regions = [self._region(part) for part in self._first_parts()]

    def regions_to_promote(self, goal: float) -> list[Region] | None:
        """Cheap regions without which the error is within `goal`. None if it takes them all."""
        for _ in range(_SPLITS):
            if (region := self._worth_splitting(goal)) is None:
                break
            self._split(region, goal)
        kept = self._to_keep(goal)
        if not self._is_within(kept, goal):
            kept = self._longest_start(kept, goal)
        chosen = [region for region in self._regions if region not in kept]
        return sorted(chosen, key=lambda region: region.error, reverse=True) if kept else None

    def culprit(self) -> Region:
        """The one node that does most harm, as far as halving shows."""
        region = max(self._regions, key=lambda region: region.error)
        while len(region.nodes) > 1:
            first, second = _runs(region.nodes, 2, dict.fromkeys(region.nodes, 1))
            half = self._region(first)
            is_most = half.error**2 >= region.error**2 / 2
            region = half if is_most else max(half, self._region(second), key=lambda r: r.error)
        return region

    def _to_keep(self, goal: float) -> list[Region]:
        """Those that are predicted to stay within `goal`, from the least worth promoting."""
        kept = [region for region in self._regions if region.error <= _NEGLIGIBLE * goal]
        for region in sorted(self._regions, key=lambda region: region.worth):
            if region not in kept and _together([*kept, region]) <= goal:
                kept.append(region)
        return kept

    def _longest_start(self, regions: list[Region], goal: float) -> list[Region]:
        """For errors that did not add as predicted. All of `regions` are too many."""
        fitting, too_many = 0, len(regions)
        while too_many - fitting > 1:
            count = (fitting + too_many) // 2
            if self._is_within(regions[:count], goal):
                fitting = count
            else:
                too_many = count
        return regions[:fitting]

    def _is_within(self, regions: list[Region], goal: float) -> bool:
        return self._measure([node for region in regions for node in region.nodes]) <= goal

    def _worth_splitting(self, goal: float) -> Region | None:
        kept = self._to_keep(goal)
        chosen = [region for region in self._regions if region not in kept]
        divisible = [region for region in chosen if len(region.nodes) > 1]
        if len(chosen) == len(self._regions):  # look for any part that can stay
            return min(divisible, key=lambda region: region.error, default=None)
        costly = (region for region in divisible if region.cost > _CHEAP)
        return max(costly, key=lambda region: region.cost, default=None)

    def _split(self, region: Region, goal: float) -> None:
        nodes, others = _runs(region.nodes, 2, self._costs)
        first = self._region(nodes)
        # The difference is good enough where it is either small or most of the error.
        is_sure = region.error < 1.5 * goal or first.error < region.error / 4 < math.inf
        left = math.sqrt(max(region.error**2 - first.error**2, 0)) if is_sure else None
        is_noise = left is not None and left < region.error / 2
        second = self._region(others, None if is_noise else left)
        at = self._regions.index(region)
        self._regions[at : at + 1] = first, second

    def _region(self, nodes: list[ir.Node], error: float | None = None) -> Region:
        error = self._measure(nodes) if error is None else error
        return Region(nodes, error, sum(self._costs[node] for node in nodes))

    def _first_parts(self) -> list[list[ir.Node]]:
        """The residual stream, which is cheap in FP32 only as a whole, and runs of the others."""
        sums = set(filter(_is_residual_sum, self._nodes))
        norms = {n for n in self._nodes if n.op_type in NORMS and sums & {*n.predecessors()}}
        stream = [node for node in self._nodes if node in sums or node in norms]
        others = [node for node in self._nodes if node not in sums and node not in norms]
        return [part for part in (stream, *_runs(others, _FIRST_REGIONS, self._costs)) if part]


def _together(regions: Iterable[Region]) -> float:
    return math.hypot(*(region.error for region in regions))


def _costs(nodes: list[ir.Node]) -> dict[ir.Node, float]:
    """Half for time, of which products take most, and half for the size of the weights."""
    times = [_HEAVY_COST if node.op_type in HEAVY else 1 for node in nodes]
    weights = (map(stored, data_inputs(node).values()) for node in nodes)
    sizes = [sum(tensor.size for tensor in own if tensor is not None) for own in weights]
    time, size = sum(times), sum(sizes) or 1
    return {n: (t / time + s / size) / 2 for n, t, s in zip(nodes, times, sizes, strict=True)}


def _runs(nodes: list[ir.Node], count: int, costs: dict[ir.Node, float]) -> list[list[ir.Node]]:
    """`count` runs of about equal cost, or one for each node if those are fewer."""
    if len(nodes) <= count:
        return [[node] for node in nodes]
    totals = list(itertools.accumulate(costs[node] for node in nodes))
    end = 1 + min(range(len(nodes) - count + 1), key=lambda i: abs(totals[i] - totals[-1] / count))
    return [nodes[:end], *(_runs(nodes[end:], count - 1, costs) if count > 1 else ())]


def _is_residual_sum(node: ir.Node) -> bool:
    operands = data_inputs(node).values()
    if node.op_type != "Add" or any(map(is_constant, operands)):
        return False
    feeds_softmax = any(reader.op_type == "Softmax" for reader in node.successors())
    return not feeds_softmax and any(len(value.consumers()) > 1 for value in operands)
