"""Says what was healed, at what cost, and where a fault remains."""

import onnx_ir as ir

from onnxfix.finding_kinds import FindingKind
from onnxfix.graph import label, location_of, walk
from onnxfix.graph.labels import location_in
from onnxfix.healing.options import listed
from onnxfix.healing.search import Progress
from onnxfix.results import Finding, Step
from onnxfix.runtime.tensorrt.client import SPECIALISATION_ADVICE
from onnxfix.verification.engine_run import ONLY_SPECIALISED, UNSTEADY
from onnxfix.verification.grading import GROSS_ERROR
from onnxfix.verification.interface import original_output_names
from onnxfix.verification.judgement import MAY_BE_BORDERLINE
from onnxfix.verification.verifier import Verdict, Verifier

KIND = FindingKind.ENGINE_FAULT
_REPORT = "`onnxfix diagnose --repro FILE` writes a small model for a bug report to NVIDIA."


def cures_made(progress: Progress, milliseconds: float | None) -> list[Finding]:
    cost = "its cost was not measured, because no engine ran"
    if milliseconds is not None:
        before = f" in place of {progress.milliseconds:.3g}" if progress.milliseconds else ""
        cost = f"the engine takes {milliseconds:.3g} ms{before}"
    return [
        KIND.finding(
            f"{fault.description}; cured by {listed(treatment)}, and {cost}",
            fix="safe",
            blocks_build=bool(fault.failing),
            **location_of(fault.node),
        )
        for fault, treatment in progress.cured
    ]


def uncured(progress: Progress, failure: Step, model: ir.Model, verifier: Verifier) -> Finding:
    fault, advice = progress.fault, f"{_tried(progress)} {_REPORT}"
    if fault is not None:
        node: ir.Node | None = fault.node
        message = fault.description
    else:
        node, message = _named_by(failure, model, verifier.original.model), failure.detail
        is_measured = failure.error is not None and not failure.detail.startswith(UNSTEADY)
        if is_measured and not progress.is_out_of_time:
            message += "; no one node is wrong by more than rounding accounts for"
            advice = "Check on real --inputs whether the error matters."
    if failure.detail.startswith(ONLY_SPECIALISED):
        advice = f"{advice} {SPECIALISATION_ADVICE}"
    where = location_in(verifier.original.model, node)
    return KIND.finding(message, advice=advice, blocks_build=failure.level == "build", **where)


def is_only_rounding(progress: Progress, failure: Step, findings: list[Finding]) -> bool:
    """Nothing points to a fault, and a finding already says why no plan is within the budget."""
    depends_on_the_run = failure.detail.startswith((UNSTEADY, ONLY_SPECIALISED))
    if progress.fault is not None or progress.is_out_of_time or depends_on_the_run:
        return False
    return any(finding.rule == FindingKind.MIXED_PRECISION.value for finding in findings)


def hidden_fault(progress: Progress) -> list[Finding]:
    """A warning, if a tensor is plainly wrong in an engine whose outputs passed."""
    fault = progress.fault
    if fault is None or fault.wrong is None or fault.wrong.gap.error < GROSS_ERROR:
        return []
    message = f"the outputs hide it on these inputs, but {fault.description}"
    advice = f"{_tried(progress)} Verify on real --inputs."
    return [KIND.finding(message, advice=advice, severity="warning", **location_of(fault.node))]


def unproved_selection(verdict: Verdict, model: ir.Model, verifier: Verifier) -> list[Finding]:
    """A warning, if the engine differs after a selection, and rounding may or may not be why."""
    step = verdict.verification.steps[-1]
    if step.status != "inconclusive" or MAY_BE_BORDERLINE not in step.detail:
        return []
    named = (n for m in (model, verifier.original.model) for n in walk(m.graph))
    node = next((node for node in named if label(node) == step.node), None)
    message = f"the engine may be wrong at this selection or before it: {step.detail}"
    advice = "Verify on several real --inputs of one shape."
    if step.detail.startswith(UNSTEADY):
        advice = "TensorRT's kernels may race. Try another release, or another precision."
    return [KIND.finding(message, advice=advice, severity="warning", **location_of(node))]


def _tried(progress: Progress) -> str:
    if progress.is_out_of_time:
        return "The search for a cure ran out of time: --heal-timeout allows more."
    tried = "; ".join(map(listed, progress.tried))
    return f"No cure was found among: {tried}." if tried else "No general cure suits it."


def _named_by(failure: Step, model: ir.Model, original: ir.Model) -> ir.Node | None:
    """The node that the step names, or the one that makes the tensor that it names."""
    names, _ = original_output_names(original, model)
    named = [node for node in walk(model.graph) if label(node) == failure.node]
    named += [
        node
        for node in model.graph
        for value in node.outputs
        if value.name and repr(names.get(value.name, value.name)) in failure.detail
    ]
    return next(iter(named), None)
