"""Judges candidates against one original, at each level of verification."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any, Literal

import onnx_ir as ir

from onnxfix.errors import InputError
from onnxfix.graph.load import is_text
from onnxfix.graph.save import save
from onnxfix.graph.validity import invalidity
from onnxfix.progress import announce
from onnxfix.results import LEVELS, Level, Step, Verification
from onnxfix.settings import Settings
from onnxfix.targets import Target
from onnxfix.verification import reference, tensorrt
from onnxfix.verification.audit import Audit, Trouble
from onnxfix.verification.baseline import Baseline
from onnxfix.verification.child import Child, borrow
from onnxfix.verification.compare import EXACT, Difference
from onnxfix.verification.cpu_comparison import CpuComparison
from onnxfix.verification.engine_levels import EngineLevels
from onnxfix.verification.grading import Lapse, Trial
from onnxfix.verification.interface import interface_change, original_output_names
from onnxfix.verification.plan import BuildPlan
from onnxfix.verification.profile import Profile, profile_of_samples
from onnxfix.verification.reference import Session, Subject
from onnxfix.verification.rounding import may_use_tf32
from onnxfix.verification.scratch import Scratch, scratch_space
from onnxfix.verification.tensorrt import TensorRT

Check = Literal["equivalence", "precision", "build", "run"]


@dataclass
class Verdict:
    verification: Verification
    failed: Check | None
    troubles: tuple[Trouble, ...] = ()
    plan: BuildPlan | None = None
    """How the engine was built, if one was tried."""
    tolerated: tuple[Lapse, ...] = ()


class Verifier:
    def __init__(
        self,
        original: Subject,
        settings: Settings,
        target: Target,
        scratch: Scratch,
        cpu: Child,
        trt: TensorRT,
        foreign: Subject | None = None,
    ) -> None:
        """`foreign` is the candidate, if onnxfix did not make it. --tolerance applies to it."""
        self.original, self.settings, self.target = original, settings, target
        self.scratch, self.trt, self._cpu = scratch, trt, cpu
        self._foreign = foreign
        self._float_tolerance = (settings.tolerance if foreign else None) or EXACT
        self._last: Trial | None = None
        self.allows_tf32 = True
        self.tolerates: Callable[[Lapse], bool] = lambda lapse: False
        """Which differences on a variation are reported, and do not fail the comparison."""
        wanted = settings.verify
        self.levels = LEVELS if wanted in ("auto", "none") else LEVELS[: LEVELS.index(wanted) + 1]
        if wanted in ("build", "run"):
            found = trt.installation()
            if reason := found.cannot_build or (found.cannot_run if wanted == "run" else None):
                raise InputError(f"--verify {wanted} cannot be reached here: {reason}")

    @cached_property
    def baseline(self) -> Baseline:
        explored = [self.original, *filter(None, [self._foreign])]
        return Baseline(self.original, self.settings, self.open_session, explored)

    @cached_property
    def _comparison(self) -> CpuComparison:
        is_foreign = self._foreign is not None
        return CpuComparison(self.baseline, lambda lapse: self.tolerates(lapse), is_foreign)

    @cached_property
    def profile(self) -> Profile:
        requested = self.baseline.requested
        return profile_of_samples(self.baseline.samples, requested[1] if requested else None)

    @cached_property
    def _engines(self) -> EngineLevels:
        return EngineLevels(
            self.trt, self.target, self.settings, self.baseline, self.profile, self.staged
        )

    def open_session(self, subject: Subject, **options: Any) -> Session:
        return Session(subject, self._cpu, self.scratch, self.settings.timeout, **options)

    @contextmanager
    def staged(self, model: ir.Model) -> Iterator[Subject]:
        """A model in memory, as the file that would be written."""
        path = self.scratch.new_path()
        try:
            save(model, path, durable=False)
            yield Subject(path, model)
        finally:
            Scratch.remove(path)

    def verify(self, candidate: Subject, *, exact: bool, up_to: Level = "run") -> Verdict:
        """`exact` also holds a reduced-precision candidate to the original's arithmetic in FP32."""
        if is_text(candidate.path):
            with self.staged(candidate.model) as binary:
                return self.verify(binary, exact=exact, up_to=up_to)
        # A candidate that goes on to higher levels is not simulated again.
        if self._last is None or self._last.subject is not candidate:
            self._last = self._trial(candidate)
        trial = self._last
        levels = [level for level in self.levels if LEVELS.index(level) <= LEVELS.index(up_to)]
        changed = interface_change(
            self.original.model, candidate.model, trial.names, self.settings.unsafe or not exact
        )
        allowed_tf32 = self.allows_tf32
        if "build" in levels and not changed:
            self._engines.start(trial, "run" in levels, self.allows_tf32)
        first, check = self._reference(trial, exact, changed)
        if "build" in levels and allowed_tf32 and not self.allows_tf32:
            self.trt.abandon_build()
            return self.verify(candidate, exact=exact, up_to=up_to)
        if first.status == "failed":
            self.trt.abandon_build()
            rest = [
                Step(level=n, status="skipped", detail="the comparison failed") for n in LEVELS[1:]
            ]
        else:
            rest = self._engines.finish(trial, run="run" in levels) if "build" in levels else []
            rest += map(self._not_asked, LEVELS[1 + len(rest) :])
        verification = self._summary([first, *rest], trial, "build" in levels)
        failure = verification.failure
        failed: Check | None = None
        if failure is not None:
            failed = check if failure.level == "reference" else failure.level
        return Verdict(verification, failed, (*trial.troubles,), trial.plan, (*trial.tolerated,))

    def judge(self, check: Check) -> Callable[[ir.Model], str | None]:
        """One check alone, for bisection."""

        def objection(model: ir.Model) -> str | None:
            with self.staged(model) as candidate:
                trial = self._trial(candidate)
                if check == "equivalence":
                    unsafe = self.settings.unsafe
                    changed = interface_change(self.original.model, model, trial.names, unsafe)
                    steps = [self._equivalence(trial, changed)]
                elif check == "precision":
                    steps = [self._precision(trial)]
                else:
                    self._engines.start(trial, "run" in self.levels, self.allows_tf32)
                    steps = self._engines.finish(trial, run=check == "run")
            return next((step.detail for step in steps if step.status == "failed"), None)

        return objection

    def _trial(self, candidate: Subject) -> Trial:
        names, guessed = original_output_names(self.original.model, candidate.model)
        notes = ["Outputs whose names differ were matched by position."] if guessed else []
        return Trial(candidate, names, notes)

    def _reference(self, trial: Trial, exact: bool, changed: str | None) -> tuple[Step, Check]:
        if exact or changed or not trial.subject.reduced:
            step = self._equivalence(trial, changed)
            if step.status == "failed" or not trial.subject.reduced:
                return step, "equivalence"
        trial.precision = trial.precision or self._precision(trial)
        return trial.precision, "precision"

    def _equivalence(self, trial: Trial, changed: str | None) -> Step:
        if changed:
            return Step(level="reference", status="failed", detail=changed)
        announce("comparing in onnxruntime")
        return self._on_cpu(trial, None, self._float_tolerance, "matches the original on the CPU")

    def _precision(self, trial: Trial) -> Step:
        announce("simulating reduced precision")
        audit, claim = Audit(self.allows_tf32), "matches in simulated reduced precision"
        step = self._on_cpu(trial, audit, self.settings.budget, claim)
        if step.status == "failed" and self.allows_tf32 and self._tf32_is_too_coarse(trial):
            self.allows_tf32 = False
            return self._precision(trial)
        reopen = partial(self.open_session, trial.subject, original_names=trial.names)
        trial.troubles = audit.troubles(reopen, self.baseline.samples)
        if step.status == "failed" and (step.error is not None or trial.troubles):
            step = replace(step, detail=f"in simulated reduced precision, {step.detail}")
        if not trial.troubles:
            return step
        first = trial.troubles[0]
        if step.status == "failed":
            return replace(step, detail=f"{step.detail}; first, {first}", node=first.node)
        trial.notes.append(f"The outputs hide it, but {first}.")
        return step

    def _tf32_is_too_coarse(self, trial: Trial) -> bool:
        """Then no promotion to FP32 can help while TF32 is on."""
        return may_use_tf32(trial.subject.model) and self._tf32_error > self.settings.budget

    @cached_property
    def _tf32_error(self) -> float:
        if self.baseline.unavailable:
            return 0
        return self.baseline.tf32_noise(self.original, {}).measure(Difference()).error

    def _on_cpu(self, trial: Trial, audit: Audit | None, tolerance: float, claim: str) -> Step:
        subject, baseline = trial.subject, self.baseline
        if (invalid := invalidity(subject.model)) and not self._original_is_invalid:
            return Step(level="reference", status="failed", detail=f"it is invalid ONNX: {invalid}")
        if baseline.unavailable:
            return Step(level="reference", status="inconclusive", detail=baseline.unavailable)
        return self._comparison.step(trial, audit, tolerance, claim)

    def _not_asked(self, level: Level) -> Step:
        return Step(level=level, status="skipped", detail=f"--verify {self.settings.verify}")

    def _summary(self, steps: list[Step], trial: Trial, used_tensorrt: bool) -> Verification:
        baseline = self.baseline
        found = (
            self._engines.installation if used_tensorrt and steps[0].status != "failed" else None
        )
        notes = [*baseline.notes, *trial.notes]
        if not self.allows_tf32:
            notes.append(f"TF32 alone gives an error of {self._tf32_error:.2g}, so it must be off.")
        if found is not None and not found.cannot_build and self._engines.stands_in:
            notes.append(f"{found} stood in for {self.target}, which was not run.")
        mixed = 0 < baseline.real_count < len(baseline.samples)
        return Verification(
            steps=tuple(steps),
            inputs="real and generated"
            if mixed
            else "real"
            if baseline.real_count
            else "generated",
            samples=len(baseline.samples) + trial.varied,
            tensorrt=str(found) if found is not None and not found.cannot_build else None,
            gpu=found.gpu if found is not None and steps[2].status != "skipped" else None,
            notes=tuple(dict.fromkeys(notes)),
        )

    @cached_property
    def _original_is_invalid(self) -> bool:
        return invalidity(self.original.model) is not None


@contextmanager
def open_verifier(
    path: Path, model: ir.Model, settings: Settings, target: Target, foreign: Subject | None = None
) -> Iterator[Verifier]:
    """`model` is `path`, loaded. It must not be changed while the verifier is open."""
    with (
        scratch_space() as scratch,
        borrow(reference.WORKER) as cpu,
        borrow(tensorrt.WORKER, settings.tensorrt_python) as builder,
    ):
        cpu.start()
        if settings.verify != "reference":
            builder.start()
        trt = TensorRT.for_target(builder, settings, target)
        yield Verifier(Subject(path, model), settings, target, scratch, cpu, trt, foreign)
