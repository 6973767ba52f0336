"""Runs a candidate in onnxruntime, and holds it against the baseline."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from copy import copy
from dataclasses import dataclass
from itertools import chain

from onnxfix.results import Step
from onnxfix.runtime.cpu import Session
from onnxfix.runtime.inputs.samples import Tensors
from onnxfix.runtime.model_file import ModelFile
from onnxfix.runtime.worker import WorkerDied, WorkerError
from onnxfix.verification.audit import Audit
from onnxfix.verification.compare import Difference, Tolerance
from onnxfix.verification.grading import Mismatch, Trial
from onnxfix.verification.judgement import Judgement
from onnxfix.verification.original.baseline import Baseline
from onnxfix.verification.original.variations import Variation
from onnxfix.verification.selections.replay import Runner, Unreplayable


@dataclass
class _Run:
    sampled: list[Difference]
    varied: list[tuple[Variation, list[Difference] | WorkerError]]
    """The differences, or why the candidate did not run."""
    fallback: str | None

    @property
    def gaps(self) -> list[Difference]:
        varied = (gap for _, gaps in self.varied if isinstance(gaps, list) for gap in gaps)
        return [*self.sampled, *varied]

    def exceeds(self, tolerance: Tolerance) -> bool:
        return any(gap.exceeds(tolerance) for gap in self.gaps)


class CpuComparison:
    """Reduced precision is judged on the samples, which are what its plan is made for. A candidate
    that `is_foreign` was not first proved in FP32, so the variations look for gross faults too."""

    def __init__(
        self, baseline: Baseline, tolerates: Callable[[Mismatch], bool], is_foreign: bool
    ) -> None:
        self._baseline, self._tolerates, self._is_foreign = baseline, tolerates, is_foreign
        self._has_tried_one_thread = False

    def step(self, trial: Trial, audit: Audit | None, tolerance: Tolerance, claim: str) -> Step:
        """With an `audit`, reduced precision is simulated."""
        baseline = self._baseline
        if plugins := trial.file.plugins:
            claim += f", apart from the plugin nodes ({', '.join(plugins)})"
        judgement = Judgement(baseline, trial, "reference", claim, tolerance, audit is not None)
        try:
            run = self._without_races(judgement, audit)
        except WorkerError as error:
            return Step(level="reference", status="failed", detail=f"it does not run: {error}")
        if run.fallback and trial.file.path != baseline.original.path:
            trial.notes.append(f"onnxruntime cannot load the result {run.fallback}.")
        step, faults = judgement.of(run.gaps, self._runner(trial, audit))
        trial.varied = sum(not variation.is_corner for variation, _ in run.varied)
        for mismatch in _mismatches(run, faults) if step.status != "failed" else ():
            is_optional = mismatch.variation.is_corner and self._is_foreign
            if not is_optional and not self._tolerates(mismatch):
                return Step(level="reference", status="failed", detail=mismatch.detail)
            trial.tolerated.append(mismatch)
        return step

    def _without_races(self, judgement: Judgement, audit: Audit | None) -> _Run:
        baseline, trial, tolerance = self._baseline, judgement.trial, judgement.tolerance
        run = self._run(trial, audit, baseline.threads)
        if not run.exceeds(tolerance):
            return run
        if baseline.repeat_on_one_thread(judgement.racing(run.gaps)):
            return self._run(trial, audit, baseline.threads)
        if audit or baseline.threads or self._has_tried_one_thread:
            return run
        self._has_tried_one_thread = True  # the candidate may race where the original does not
        if (calm := self._run(trial, audit, threads=1)).exceeds(tolerance):
            return run
        baseline.use_one_thread()
        return calm

    def _run(self, trial: Trial, audit: Audit | None, threads: int) -> _Run:
        baseline, edit = self._baseline, audit.instrument if audit else None
        session = baseline.open(trial.file, edit=edit, original_names=trial.names, threads=threads)
        outputs: Iterator[Tensors] = map(session.run, baseline.samples)
        outputs = map(trial.as_original, map(audit.record, outputs) if audit else outputs)
        gaps = (baseline.differences(n, got, is_strict=not audit) for n, got in enumerate(outputs))
        sampled = list(chain.from_iterable(gaps))
        varies = self._is_foreign or not audit
        varied = list(self._vary(trial, session, audit is not None)) if varies else []
        session.discard()
        return _Run(sampled, varied, session.fallback)

    def _vary(
        self, trial: Trial, session: Session, is_reduced: bool
    ) -> Iterator[tuple[Variation, list[Difference] | WorkerError]]:
        baseline = self._baseline
        for sample, variation in enumerate(baseline.variations, len(baseline.samples)):
            if is_reduced and (variation.is_scaled or variation.may_mask_a_whole_row):
                continue
            try:
                outputs = trial.as_original(session.run(variation.feeds))
            except WorkerError as error:
                yield variation, error
                if isinstance(error, WorkerDied) and not variation.is_resized:
                    return  # it may hang on the rest too
                continue
            yield variation, baseline.differences(sample, outputs, is_strict=not is_reduced)

    def _runner(self, trial: Trial, audit: Audit | None) -> Runner:
        def run(file: ModelFile, inputs: Sequence[Tensors]) -> list[Tensors]:
            edit = copy(audit).instrument if audit else None  # the audit keeps what it has found
            try:
                session = self._baseline.open(file, edit=edit, original_names=trial.names)
                outputs = [session.run(feeds) for feeds in inputs]
            except WorkerError as error:
                raise Unreplayable(str(error)) from None
            session.discard()
            return outputs

        return run


def _mismatches(run: _Run, faults: Mapping[int, Difference]) -> Iterator[Mismatch]:
    for variation, gaps in run.varied:
        if isinstance(gaps, WorkerError):
            yield Mismatch(variation, f"with {variation.change}, it does not run: {gaps}", False)
        elif gaps and gaps[0].sample in faults:
            yield Mismatch(variation, f"with {variation.change}, {faults[gaps[0].sample]}", True)
