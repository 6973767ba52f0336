"""Heals the result of `apply`, and has it verified."""

import time
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace

import onnx_ir as ir

from onnxfix.diagnosis.engine.measurements import TELLING_RATIO
from onnxfix.diagnosis.pieces import computed
from onnxfix.diagnosis.sampled_model import SampledModel
from onnxfix.graph.io.load import load
from onnxfix.healing.cures import Cure, cured
from onnxfix.healing.findings import KIND, cures_made, hidden_fault, is_only_rounding, uncured
from onnxfix.healing.search import CureSearch, Progress
from onnxfix.progress import announce, narrating
from onnxfix.results import Finding
from onnxfix.rewrite.runner import Outcome, Rewrite
from onnxfix.runtime.model_file import ModelFile
from onnxfix.runtime.simulation.rounding import has_reduced_precision
from onnxfix.verification.compare import EXACT
from onnxfix.verification.selections.decisions import find_decisions
from onnxfix.verification.verifier import Verdict, Verifier


@dataclass(frozen=True)
class Healed:
    outcome: Outcome
    verdict: Verdict
    cures: tuple[Cure, ...] = ()


def with_cures(outcome: Outcome, model: ir.Model, changes: Sequence[Finding]) -> Outcome:
    rewrites = [*outcome.rewrites, Rewrite(KIND.value, None, tuple(changes))]
    return Outcome(model, rewrites, outcome.findings)


def is_suspicious(verdict: Verdict, model: ir.Model) -> bool:
    """Whether an FP32 engine that passed is further off than simulated TF32, as when a residual
    path dilutes a wrong tensor. In FP16, honest engines stray too far from their simulation.

    An unproved engine whose results vary between runs is suspicious too.
    """
    if not verdict.is_steady and verdict.verification.status("run") == "inconclusive":
        return True
    if verdict.verification.level != "run" or not verdict.noise or has_reduced_precision(model):
        return False
    return (verdict.verification.steps[-1].error or 0) > max(EXACT, TELLING_RATIO * verdict.noise)


@dataclass(frozen=True)
class Healer:
    verifier: Verifier
    banned: Collection[Rewrite]
    """The rewrites that were undone."""
    started: float = field(default_factory=time.monotonic)
    rounds: int = 3
    """A cured build may give a wrong engine, and a cured engine be wrong on its other kernels."""

    @narrating()
    def heal(self, outcome: Outcome, verdict: Verdict) -> Healed:
        """`verdict` failed at `build` or `run`, or is suspicious. If no cure is verified, the
        outcome comes back with a finding."""
        failure, baseline = verdict.verification.failure, self.verifier.baseline
        doubt = "is further off than simulated rounding" if verdict.is_steady else "is unsteady"
        announce(
            f"level {failure.level} fails, so looking for a cure: {failure.detail}"
            if failure
            else f"the engine {doubt}, so looking inside it"
        )
        with baseline.runtime.staged(outcome.model) as staged:
            sampled = SampledModel.of(baseline, ModelFile(staged.path, load(staged.path)))
            tf32 = verdict.plan is None or verdict.plan.tf32
            sampled = replace(
                sampled,
                tf32=tf32,
                kernels=verdict.kernels,
                is_scrutinised=failure is None and not sampled.file.reduced,
                is_steady=verdict.is_steady,
            )
            progress = self._search(outcome.model, sampled, verdict)
        if progress.cured and (healed := self._verified(outcome, verdict, progress, sampled)):
            return healed
        if progress.cured and progress.fault is None:
            progress.fault, last = progress.cured[0]
            progress.tried = [last]
        if failure is None:
            outcome.findings += hidden_fault(progress)
        elif not is_only_rounding(progress, failure, outcome.findings):
            outcome.findings.append(uncured(progress, failure, outcome.model, self.verifier))
        return Healed(outcome, verdict)

    def _cured(self, model: ir.Model, cures: Sequence[Cure]) -> ir.Model:
        runtime = self.verifier.runtime
        return cured(model, cures, runtime.target, runtime.settings, self.banned)

    def _search(self, model: ir.Model, sampled: SampledModel, verdict: Verdict) -> Progress:
        runtime, known = self.verifier.runtime, verdict.engine_failure
        # What follows a selection may differ for no fault, so its inputs are looked at too.
        cuts = (cut for found in find_decisions(self.verifier.subject.model) for cut in found.cuts)
        probes = tuple(dict.fromkeys(filter(computed(sampled.graph).__contains__, cuts)))
        search = CureSearch(model, sampled, self._cured, runs=verdict.failed != "build")
        may_hang = known is not None and known.is_hang
        left = runtime.settings.heal_timeout - (time.monotonic() - self.started)
        with runtime.tensorrt.searching(left, may_hang):
            return search.run(known, probes)

    def _verified(
        self, outcome: Outcome, before: Verdict, progress: Progress, sampled: SampledModel
    ) -> Healed | None:
        announce("verifying the cured model")
        model = self._cured(outcome.model, progress.cures)
        with self.verifier.runtime.staged(model) as candidate:
            after = self.verifier.verify(candidate, exact=False)
        has_run = after.verification.status("run") == "passed"
        changes = cures_made(progress, sampled.milliseconds() if has_run else None)
        healed = Healed(with_cures(outcome, model, changes), after, (*progress.cures,))
        goes_on = self.rounds > 1 and (progress.fault is None or before.failed == "build")
        is_other = after.kernels != before.kernels and is_suspicious(after, model)
        if goes_on and (after.failed == "run" or is_other):
            further = replace(self, rounds=self.rounds - 1).heal(healed.outcome, after)
            healed = replace(further, cures=(*healed.cures, *further.cures))
            if before.failed is not None:
                return healed
        if before.failed is None:
            verdicts = before, healed.verdict
            errors = [verdict.verification.steps[-1].error or 0 for verdict in verdicts]
            is_better = before.verification.level != "run" or errors[1] < errors[0]
            return healed if is_better and healed.verdict.verification.level == "run" else None
        return healed if after.failed is None else None
