"""What FP16 can do to a model, as far as its graph shows."""

import math
from collections.abc import Iterator
from dataclasses import replace

import onnx_ir as ir

from onnxfix.finding_kinds import FindingKind
from onnxfix.graph import all_values, location_of, walk
from onnxfix.graph.analysis.squares import SQUARE_REDUCTIONS, square_to_root
from onnxfix.graph.io.stamp import recorded_precision
from onnxfix.graph.traits import PRODUCTS
from onnxfix.graph.walks import remembering
from onnxfix.precision.interval import ASSUMED_HEADROOM, FP16_LARGEST, Interval
from onnxfix.precision.operators import COPIES, data_inputs, float_outputs
from onnxfix.precision.ranges import Ranges
from onnxfix.precision.source import Source, can_be_widened, source_of
from onnxfix.precision.structure import INDEX, POSITION, lost_epsilons, structural_reasons
from onnxfix.results import Finding
from onnxfix.settings import Settings
from onnxfix.targets import Target

_USUAL_PEAK = 16  # times the root mean square
_OUTLIER_PEAK = 1024  # flan-t5's residual stream has reached 860 times its estimated size
_ROUNDED = {
    INDEX: "FP16 rounds arithmetic that becomes an index or a shape",
    POSITION: "FP16 rounds a position code before its sine or cosine",
}
_CONVERT = "Convert the FP32 model with `apply --precision fp16`."
_PLAN = "For an FP16 engine, use `apply --precision fp16` and the command that it prints."
_LOST_EPSILON = "an epsilon is zero in FP16, so a row of zeros is divided by zero"


@remembering()
def hazards(model: ir.Model, settings: Settings, target: Target) -> list[Finding]:
    """Warnings. Those with a safe fix go when the model is planned afresh."""
    types = {value.dtype for value in all_values(model.graph)}
    if not settings.wants(FindingKind.FP16_HAZARD) or recorded_precision(model):
        return []
    if ir.DataType.FLOAT16 not in types:
        is_exposed = target.is_weakly_typed and not settings.precision
        return list(_under_weak_typing(model)) if is_exposed else []
    source = source_of(model)
    repairable = can_be_widened(model) and ir.DataType.BFLOAT16 not in types
    return [
        *(_warning(node, _LOST_EPSILON, _CONVERT) for node in lost_epsilons(source.model)),
        *(
            _warning(node, text, None if repairable else _CONVERT)
            for node, text in _hazards(source)
        ),
    ]


def _warning(node: ir.Node, message: str, advice: str | None) -> Finding:
    found = FindingKind.FP16_HAZARD.finding(message, severity="warning", **location_of(node))
    return replace(found, fix="none" if advice else "safe", advice=advice)


def _under_weak_typing(model: ir.Model) -> Iterator[Finding]:
    """The first tensor of each kind in an FP32 model that no rewrite keeps within FP16."""
    ranges = Ranges(model)
    in_norms = {
        member
        for node in walk(model.graph)
        if node.op_type in SQUARE_REDUCTIONS
        for member in square_to_root(node)
    }
    masks: dict[ir.Value, tuple[ir.Node, str]] = {}
    large: dict[ir.Value, tuple[ir.Node, str]] = {}
    for node in walk(model.graph):
        for position, value in data_inputs(node).items():
            known = ranges[value]
            if (node, position) in ranges.clamps and known.mask and math.isfinite(known.peak):
                masks.setdefault(value, (node, f"is a mask of {-known.peak:.2g}, which overflows"))
        if node.op_type in (*PRODUCTS, "Add") and node not in in_norms:
            for value in (v for v in float_outputs(node) if _lacks_headroom(ranges[v])):
                size = f"{ranges[value].typical:.3g}"
                large[value] = node, f"is typically {size}, and its outliers may overflow"
    for found in filter(None, (masks, large)):
        (value, (node, claim)), *others = found.items()
        more = f", like {len(others)} more tensor(s)" if others else ""
        yield _warning(node, f"{value.name!r} {claim} under `trtexec --fp16`{more}", _PLAN)


def _lacks_headroom(known: Interval) -> bool:
    """Behind a norm the weights alone set the size, and outliers are far above it."""
    headroom = _OUTLIER_PEAK if known.proved else _USUAL_PEAK
    return not known.mask and min(known.peak, known.typical * headroom) > FP16_LARGEST


def _hazards(source: Source) -> Iterator[tuple[ir.Node, str]]:
    ranges, reasons = Ranges(source.model), structural_reasons(source.model)

    def overflows(value: ir.Value) -> bool:
        known = ranges[value]
        reach = known.peak if known.proved else known.peak / ASSUMED_HEADROOM * _USUAL_PEAK
        return reach > FP16_LARGEST and (known.proved or known.typical * _USUAL_PEAK > FP16_LARGEST)

    for node in (node for node in source.model.graph.all_nodes() if node in source.was_narrow):
        operands, reason = data_inputs(node).values(), reasons.get(node)
        rounds = node.op_type not in (*COPIES, "Constant") or (
            node.op_type == "Cast" and not operands
        )
        if reason in _ROUNDED and rounds:
            yield node, _ROUNDED[reason]
        elif node.op_type == "Mul" and any(ranges[v].mask and overflows(v) for v in operands):
            yield node, "a mask constant is infinite in FP16, and zero times infinity is NaN"
        elif (
            rounds
            and any(map(overflows, float_outputs(node)))
            and not any(map(overflows, operands))
        ):
            yield node, "the weights allow a result above 65504, which overflows in FP16"
