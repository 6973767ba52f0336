"""Heals the result of `apply`, has it verified, and says what was done."""

from collections.abc import Collection, Sequence
from dataclasses import replace

import onnx_ir as ir

from onnxfix.diagnosis.sampled_model import SampledModel
from onnxfix.finding_kinds import FindingKind
from onnxfix.graph import label, location_of, walk
from onnxfix.graph.io.load import load
from onnxfix.healing.cures import Cure, cured
from onnxfix.healing.options import Treatment
from onnxfix.healing.search import CureSearch, Progress
from onnxfix.progress import announce, narrating
from onnxfix.results import Finding, Step
from onnxfix.rewrite.runner import Outcome, Rewrite
from onnxfix.runtime.model_file import ModelFile
from onnxfix.verification.interface import original_output_names
from onnxfix.verification.verifier import Verdict, Verifier

KIND = FindingKind.ENGINE_FAULT
_CURES_NAMED = 3
_REPORT = "`onnxfix diagnose --repro FILE` writes a small model for a bug report to NVIDIA."


def with_cures(outcome: Outcome, model: ir.Model, changes: Sequence[Finding]) -> Outcome:
    rewrites = [*outcome.rewrites, Rewrite(KIND.value, None, tuple(changes))]
    return Outcome(model, rewrites, outcome.findings)


def listed(cures: Treatment) -> str:
    more = f" and {len(cures) - _CURES_NAMED} more" if len(cures) > _CURES_NAMED else ""
    return ", ".join(map(str, cures[:_CURES_NAMED])) + more


@narrating()
def heal(
    outcome: Outcome, verdict: Verdict, verifier: Verifier, banned: Collection[Rewrite]
) -> tuple[Outcome, Verdict, list[Cure]]:
    """`verdict` failed at `build` or `run`. If nothing cures that, a finding says where it is."""
    runtime, failure = verifier.runtime, verdict.verification.failure
    assert failure is not None
    announce(f"level {failure.level} fails, so looking for a cure: {failure.detail}")

    def curing(model: ir.Model, cures: Sequence[Cure]) -> ir.Model:
        return cured(model, cures, runtime.target, runtime.settings, banned)

    with runtime.staged(outcome.model) as staged:
        sampled = SampledModel.of(verifier.baseline, ModelFile(staged.path, load(staged.path)))
        sampled = replace(sampled, tf32=verdict.plan is None or verdict.plan.tf32)
        search, known = (
            CureSearch(outcome.model, sampled, curing, verdict.failed == "run"),
            verdict.engine_failure,
        )
        with runtime.tensorrt.searching(
            runtime.settings.heal_timeout, bool(known and known.is_hang)
        ):
            progress = search.run(known)
    if progress.cured and progress.fault is None and not progress.is_out_of_time:
        announce("verifying the cured model")
        with runtime.staged(model := curing(outcome.model, progress.cures)) as candidate:
            second = verifier.verify(candidate, exact=False)
        runs = second.verification.status("run") == "passed"
        changes = _changes(progress, sampled.milliseconds() if runs else None)
        if second.failed is None:
            return with_cures(outcome, model, changes), second, progress.cures
        if (verdict.failed, second.failed) == ("build", "run"):
            healed, third, more = heal(
                with_cures(outcome, model, changes), second, verifier, banned
            )
            return healed, third, [*progress.cures, *more]
        progress.fault, last = progress.cured[-1]
        progress.tried = [last]
    outcome.findings.append(_uncured(progress, failure, outcome.model, verifier))
    return outcome, verdict, []


def _changes(progress: Progress, milliseconds: float | None) -> list[Finding]:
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


def _uncured(progress: Progress, failure: Step, model: ir.Model, verifier: Verifier) -> Finding:
    fault, seconds = progress.fault, verifier.settings.heal_timeout
    tried = "; ".join(map(listed, progress.tried))
    advice = f"No cure was found among: {tried}." if tried else "No general cure suits it."
    if progress.is_out_of_time:
        advice = f"The search for a cure stopped after {seconds:g} s: --heal-timeout allows more."
    node, message = (fault.node, fault.description) if fault else (None, failure.detail)
    if fault is None:
        node = _named_by(failure, model, verifier.original.model)
        if failure.error is not None and not progress.is_out_of_time:
            message += "; no one node is wrong by more than rounding accounts for"
            advice = "Check on real --inputs whether the error matters."
    blocks = failure.level == "build"
    return KIND.finding(
        message, advice=f"{advice} {_REPORT}", blocks_build=blocks, **location_of(node)
    )


def _named_by(failure: Step, model: ir.Model, original: ir.Model) -> ir.Node | None:
    """The node that the step names, or the one that makes the output that it names."""
    names, _ = original_output_names(original, model)
    outputs = [
        v for v in model.graph.outputs if repr(names.get(v.name or "", v.name)) in failure.detail
    ]
    named = (node for node in walk(model.graph) if label(node) == failure.node)
    return next(named, outputs[0].producer() if outputs else None)
