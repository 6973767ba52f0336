"""Describes a plan for the report."""

import math
from collections import defaultdict
from collections.abc import Iterable
from typing import TypeVar

import onnx_ir as ir

from onnxfix.graph import label
from onnxfix.precision.interval import FP16_LARGEST
from onnxfix.precision.masks import MASK_VALUE, Use
from onnxfix.precision.operators import data_inputs, float_outputs
from onnxfix.precision.plan import Plan, Planner
from onnxfix.precision.ranges import SAMPLED_HEADROOM
from onnxfix.precision.structure import INTEGERS
from onnxfix.results.precision import Kept, PrecisionReport, RangeEvidence, Rescaled

Key = TypeVar("Key")


def summarize(planner: Planner, plan: Plan, precision: str, samples: int) -> PrecisionReport:
    wide = [(plan.wide[node], node) for node in planner.nodes if node in plan.wide]
    kept = _grouped(pair for pair in wide if pair[1] not in planner.promoted)
    promoted = _grouped((reason, node) for node, reason in planner.promoted.items())
    shifted = _grouped((shifts.output, node) for node, shifts in plan.narrow.items())
    bases = _grouped((_basis(planner, plan, node), node) for node in plan.narrow)
    clamping = {node for node, _ in plan.clamps}
    return PrecisionReport(
        precision=precision,
        converted=len(plan.narrow),
        kept=tuple(Kept(reason=reason, nodes=nodes) for reason, nodes in kept.items()),
        promoted=tuple(Kept(reason=reason, nodes=nodes) for reason, nodes in promoted.items()),
        rescaled=tuple(Rescaled(exponent=k, nodes=shifted[k]) for k in sorted(shifted) if k),
        clamped_masks=tuple(dict.fromkeys(label(n) for n in plan.narrow if n in clamping)),
        ranges=RangeEvidence(samples=samples, **bases) if precision == "fp16" else None,
    )


def _basis(planner: Planner, plan: Plan, node: ir.Node) -> str:
    """The weakest ground on which an input or output of the node is known to fit."""
    shifts = plan.narrow[node]
    held = [
        (v, shifts.inputs[i]) for i, v in data_inputs(node).items() if (node, i) not in plan.clamps
    ]
    held += [(value, shifts.output) for value in float_outputs(node)]
    unproved = [v for v, shift in held if _bound(planner, plan, v) > FP16_LARGEST * 2.0**shift]
    if not unproved:
        return "proved"
    return "sampled" if all(_is_sampled(planner, value) for value in unproved) else "assumed"


def _bound(planner: Planner, plan: Plan, value: ir.Value) -> float:
    masks = planner.ranges.masks_in.get(value, ())
    return planner.extent(value).bound + sum(_mask_bound(planner, plan, use) for use in masks)


def _mask_bound(planner: Planner, plan: Plan, use: Use) -> float:
    """Clamping makes a mask fit. It proves nothing of unbounded floats, which it would cut off."""
    mask = data_inputs(use[0])[use[1]]
    source, bound = mask.producer(), planner.extent(mask).bound
    is_unclipped = source in plan.narrow and not plan.narrow[source].output
    is_from_integers = source in plan.wide and plan.wide[source] == INTEGERS
    is_known = planner.ranges[mask].proved or is_from_integers
    return min(plan.clamps.get(use, bound), bound) if is_known and not is_unclipped else bound


def _is_sampled(planner: Planner, value: ir.Value) -> bool:
    if (basis := planner.extent(value).basis) != "proved":
        return basis == "sampled"
    peak = planner.peaks.get(value.name or "", math.inf)  # of scores that are proved but for a mask
    return peak * SAMPLED_HEADROOM + MASK_VALUE <= FP16_LARGEST


def _grouped(pairs: Iterable[tuple[Key, ir.Node]]) -> dict[Key, tuple[str, ...]]:
    groups = defaultdict(list)
    for key, node in pairs:
        groups[key].append(label(node))
    return {key: tuple(labels) for key, labels in groups.items()}
