"""Turns an error that is too large into nodes to promote, or into the reason why none would do."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import partial

import onnx_ir as ir

from onnxfix.precision.sensitivity import Region, Sensitivity
from onnxfix.precision.trials import Case, Nodes, Trials
from onnxfix.runtime.simulation.rounding import may_keep_tf32

MARGIN = 0.7
"""The simulation must stay within this share of the budget: engines and other inputs differ."""
# Trials differ a little from the simulation, so they aim lower.
_AIM = 0.6
# Engines have been two to three times as far off as the simulation.
_FAULT_RATIO = 8
# An engine that is this many budgets off, for no reason that the simulation shows, needs a cure.
_FAR_OFF = 3
# The least share of the simulated error that one try leaves, for an engine that missed the budget.
_AFTER_MISS = 0.25
_WIDEN = "Raise --tolerance, or pass --inputs that are like the real ones."


@dataclass(frozen=True)
class Shortfall:
    """Why no plan is within the budget."""

    cause: str
    node: ir.Node | None
    advice: str = _WIDEN


@dataclass
class Remedy:
    regions: list[Region] = field(default_factory=list)
    tf32_error: float | None = None
    """Set if TF32 must be off: the error that would remain with it."""


def is_plainly_wrong(in_engine: float, simulated: float, budget: float) -> bool:
    return in_engine > max(_FAULT_RATIO * simulated, _FAR_OFF * budget)


def for_simulation(trials: Trials, budget: float, allows_tf32: bool) -> Remedy | Shortfall:
    tf32 = trials.products if allows_tf32 else []
    cases = trials.cases(tf32)
    # Trials do not measure quite as the simulation does, so their goal is in proportion.
    seen = min(cases[0].planned, 1) / min(trials.simulated, 1)
    if seen * _FAULT_RATIO < 1:
        cause = "the simulation's error is not that of rounding alone"
        return Shortfall(cause, _culprit(cases[0]).nodes[0])
    scale = budget * (seen if cases[0].planned < 1 else 1)
    remedy = _promote(cases, _AIM * scale, MARGIN * scale)
    if isinstance(remedy, Shortfall):
        return remedy
    rest = _without(trials.narrow, remedy.regions)
    if len(set(tf32) - set(rest)) and (coarse := cases[0].error(rest, tf32)) > MARGIN * scale:
        remedy.tf32_error = coarse
    return remedy


def for_engine(trials: Trials, error: float, budget: float) -> Remedy | Shortfall:
    """`error` is the engine's, with TF32 off. Some releases use it for matrices all the same."""
    case = trials.cases(())[0]
    goal = case.planned * max(MARGIN * budget / error, _AFTER_MISS)
    wide = wide_matrix_products(trials.products, trials.narrow)
    return _floor_of(wide, case, error, budget) or _promote([case], goal, goal)


def tf32_floor(trials: Trials, error: float, budget: float) -> Shortfall | None:
    """For a search that has failed. Only now do convolutions count, since the simulation takes
    the worst of their kernels."""
    wide = wide_products(trials.products, trials.narrow)
    return _floor_of(wide, trials.cases(())[0], error, budget)


def blame(trials: Trials) -> Shortfall:
    """For a search that has run out of tries."""
    return _most_harmful(_culprit(trials.cases(())[0]))


def wide_products(nodes: Iterable[ir.Node], narrow: Nodes) -> list[ir.Node]:
    return [node for node in nodes if may_keep_tf32(node) and node not in narrow]


def wide_matrix_products(nodes: Iterable[ir.Node], narrow: Nodes) -> list[ir.Node]:
    return [node for node in wide_products(nodes, narrow) if not node.op_type.startswith("Conv")]


def maker_of_output(model: ir.Model, detail: str) -> ir.Node | None:
    """Of the output that a step's `detail` names, or else of the first."""
    outputs = sorted(model.graph.outputs, key=lambda value: repr(value.name) not in detail)
    return next(filter(None, (value.producer() for value in outputs)), None)


def _promote(cases: list[Case], goal: float, enough: float) -> Remedy | Shortfall:
    """What serves the worst sample mostly serves the others."""
    remedy = Remedy()
    for case in (case for case in cases if case.planned > goal):
        rest = _without(case.trials.narrow, remedy.regions)
        if case.error(rest) <= enough:
            continue
        sensitivity = Sensitivity(rest, case.error)
        if (regions := sensitivity.regions_to_promote(goal)) is None:
            return _most_harmful(sensitivity.culprit())
        remedy.regions += regions
    return remedy


def _without(nodes: Nodes, regions: list[Region]) -> list[ir.Node]:
    promoted = {node for region in regions for node in region.nodes}
    return [node for node in nodes if node not in promoted]


def _floor_of(wide: list[ir.Node], case: Case, error: float, budget: float) -> Shortfall | None:
    """If TF32 in these products, which are FP32 already, accounts for the engine's error."""
    floor = case.error((), wide) if wide else 0
    if floor <= MARGIN * budget or min(error, 1) > _FAULT_RATIO * floor:
        return None
    return Shortfall(
        f"TF32 in the FP32 products alone gives {_described(floor)}, "
        "and some releases use it even when it is switched off",
        Sensitivity(wide, partial(case.error, ())).culprit().nodes[0],
        "Raise --tolerance, or build with a release that can do without TF32.",
    )


def _culprit(case: Case) -> Region:
    return Sensitivity(list(case.trials.narrow), case.error).culprit()


def _most_harmful(culprit: Region) -> Shortfall:
    cause = f"rounding does most harm in one node, which alone gives {_described(culprit.error)}"
    return Shortfall(cause, culprit.nodes[0])


def reason_for(region: Region) -> str:
    return f"rounding there alone gives {_described(region.error)}"


def _described(error: float) -> str:
    return f"an error of {error:.2g}" if error < math.inf else "NaN, infinity or another shape"
