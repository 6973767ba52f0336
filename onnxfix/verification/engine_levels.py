"""The levels `build` and `run`: what the installed TensorRT makes of a candidate."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial

import onnx_ir as ir

from onnxfix.graph import label
from onnxfix.progress import announce
from onnxfix.results import Step
from onnxfix.runtime.inputs.samples import Tensors
from onnxfix.runtime.model_file import ModelFile
from onnxfix.runtime.runtime import Runtime
from onnxfix.runtime.simulation.rounding import may_use_tf32
from onnxfix.runtime.tensorrt.failures import EngineFailure
from onnxfix.runtime.tensorrt.plan import plan_build
from onnxfix.targets import Target
from onnxfix.targets.limit import violations
from onnxfix.verification.compare import EXACT, Difference, Tolerance, tolerance_for
from onnxfix.verification.grading import Trial, unproved
from onnxfix.verification.judgement import Judgement
from onnxfix.verification.original.baseline import Baseline
from onnxfix.verification.selections.replay import Unreplayable
from onnxfix.verification.stand_in import SupportGap, find_gap


@dataclass
class _Attempt:
    build: Step
    run: Step | None = None
    node: ir.Node | None = None
    """The node at which the build failed."""
    unparsed: bool = False
    differing: Collection[str] = ()
    """The outputs in which the engine is wrong, by the original's names."""

    @property
    def steps(self) -> list[Step]:
        return [self.build, *([self.run] if self.run else [])]

    @property
    def failed(self) -> bool:
        return any(step.status == "failed" for step in self.steps)


class EngineLevels:
    def __init__(
        self, runtime: Runtime, baseline: Baseline, tolerances: Mapping[str, float]
    ) -> None:
        """`tolerances` are those of single outputs."""
        self._tolerances = tolerances
        self.runtime, self.baseline = runtime, baseline
        self.tensorrt, self.target = runtime.tensorrt, runtime.target
        self.installation = runtime.tensorrt.installation
        self._tf32_has_failed = False

    @cached_property
    def stands_in(self) -> bool:
        return not self.installation.target.releases.overlaps(self.target.releases)

    def start(
        self, trial: Trial, run: bool, allows_tf32: bool = True, is_wide: bool = False
    ) -> None:
        """The build goes on alongside the caller. `run` is whether the engine is to be run."""
        file, found = trial.file, self.installation
        if found.cannot_build:
            return
        tolerance, outputs = self._tolerance(file), self.baseline.original.model.graph.outputs
        strict = self._tf32_has_failed or any(tolerance.of(v.name or "") <= EXACT for v in outputs)
        runs = run and self._why_not_run(file) is None
        tf32 = allows_tf32 and not (runs and strict and may_use_tf32(file.model))
        baseline = self.baseline
        trial.is_wide = is_wide and baseline.wide_profile != baseline.profile
        profile = baseline.wide_profile if trial.is_wide else baseline.profile
        trial.plan = plan_build(file.model, profile, found.libraries, tf32)
        self.tensorrt.start_build(file, trial.plan)

    def finish(self, trial: Trial, run: bool) -> list[Step]:
        """The step for `build`, and with `run` that for `run`."""
        attempt = self._attempt(trial, run)
        is_real = attempt.node is not None and violations(attempt.node, self.target)
        if not attempt.failed or is_real or not self.stands_in:
            return attempt.steps
        gap = find_gap(trial.file, self.installation.target, self.target)
        if gap is None:
            return attempt.steps
        if (copy := gap.lowered()) is None:
            return self._excused(attempt, trial, gap, "").steps
        with self.runtime.staged(copy) as file:
            second = Trial(file, trial.names)
            self.start(second, run, trial.plan is None or trial.plan.tf32)
            retried = self._excused(self._attempt(second, run), trial, gap, gap.describe_copy())
        if attempt.build.status == "passed":
            retried.build = attempt.build
        if trial.plan is not None and second.plan is not None:
            trial.plan = replace(trial.plan, tf32=second.plan.tf32)
        return retried.steps

    def _attempt(self, trial: Trial, run: bool) -> _Attempt:
        attempt = self._build(trial)
        if run:
            attempt.run, attempt.differing = self._run(trial, attempt.build)
        step = attempt.run
        if step and step.status != "passed" and attempt.differing and self._uses_tf32(trial):
            self._tf32_has_failed = True
            self.start(trial, run, is_wide=trial.is_wide)
            return self._attempt(trial, run)
        if (
            trial.is_wide
            and trial.plan is not None
            and (fault := self._fault_of_width(trial, attempt))
        ):
            wide = trial.plan.profile
            self.start(trial, run, trial.plan.tf32)
            attempt = self._attempt(trial, run)
            if attempt.failed:  # the profile was not to blame
                trial.plan = replace(trial.plan, profile=wide)
            else:
                trial.narrowed = fault.rstrip(".")
        return attempt

    def _fault_of_width(self, trial: Trial, attempt: _Attempt) -> str | None:
        """A failure that the sizes which onnxfix added to the profile may have caused."""
        is_explained = attempt.node is not None and violations(attempt.node, self._builder)
        if attempt.unparsed or is_explained:
            return None
        return next((step.detail for step in attempt.steps if step.status == "failed"), None)

    def _build(self, trial: Trial) -> _Attempt:
        found, step = self.installation, partial(Step, level="build")
        if trial.plan is None:
            return _Attempt(step(status="skipped", detail=found.cannot_build or ""))
        announce(f"building an engine with {found}")
        build = self.tensorrt.finish_build(self._builder)
        trial.plan, failure = build.plan, build.failure
        trial.failure = failure
        if failure is None:
            return _Attempt(step(status="passed", detail=f"{found} builds an engine"))
        if found.cannot_run and failure.needs_gpu:
            detail = f"{found} needs a GPU to build this model"
            return _Attempt(step(status="skipped", detail=detail))
        node = failure.node
        if node is not None and self._lacks_plugin(node):
            lack = "cannot build" if node.op_type in found.with_plugins.plugins else "does not have"
            detail = f"{found} {lack} the {node.op_type} plugin here"
            return _Attempt(step(status="skipped", detail=detail, node=label(node)))
        failed = step(status="failed", detail=str(failure), node=label(node) if node else None)
        return _Attempt(failed, node=node, unparsed=failure.phase == "parser")

    @property
    def _builder(self) -> Target:
        """A loaded plugin can be judged only in the release that it is meant for, on a GPU."""
        found = self.installation
        judged = not self.stands_in and not found.cannot_run
        return found.with_plugins if judged else found.target

    def _lacks_plugin(self, node: ir.Node) -> bool:
        is_plugin = self.target.has_plugin(node.op_type) and not violations(node, self.target)
        return is_plugin and node.op_type not in self._builder.plugins

    def _run(self, trial: Trial, build: Step) -> tuple[Step, set[str]]:
        found, baseline, step = self.installation, self.baseline, partial(Step, level="run")
        reason = found.cannot_run or (None if build.status == "passed" else "there is no engine")
        if reason := reason or self._why_not_run(trial.file):
            return step(status="skipped", detail=reason), set()
        announce(f"running the engine on {found.gpu}")
        try:
            outputs = {n: self._outputs(trial, feeds) for n, feeds in enumerate(baseline.samples)}
        except EngineFailure as failure:
            trial.failure = failure
            return step(status="failed", detail=str(failure)), set()
        if baseline.is_random:
            return step(status="inconclusive", detail="the model's outputs are random"), set()
        return self._compare(trial, outputs)

    def _compare(self, trial: Trial, outputs: dict[int, Tensors]) -> tuple[Step, set[str]]:
        """A fault at a corner of the wide profile fails too, so that the narrow one is tried."""
        baseline, tolerance = self.baseline, self._tolerance(trial.file)
        failed = partial(Step, level="run", status="failed")
        # TF32 is allowed for only once its flag is cleared: some releases use it regardless.
        allows_for_tf32 = not (trial.file.reduced or self._uses_tf32(trial))
        claim = f"the engine matches the original on {self.installation.gpu}"
        judgement = Judgement(
            baseline, trial, "run", claim, tolerance, trial.file.reduced, allows_for_tf32
        )
        gaps = self._differences(trial, outputs)
        if judgement.may_race(gaps) and baseline.repeat_on_one_thread():
            gaps = self._differences(trial, outputs)
        tries_corners = trial.is_wide and not judgement.is_plainly_wrong(gaps)
        corners = dict(enumerate(baseline.corners if tries_corners else (), len(outputs)))
        for number, corner in corners.items():  # now, since a replay replaces the engine
            try:
                outputs[number] = self._outputs(trial, corner.feeds)
            except EngineFailure as failure:
                return failed(detail=f"with {corner.change}, {failure}"), set()
        at_corners = self._differences(trial, {number: outputs[number] for number in corners})
        step, faults = judgement.of([*gaps, *at_corners], partial(self._run_copy, trial), outputs)
        if step.status != "passed":
            return step, unproved(gaps, tolerance, judgement.noises)
        for number, fault in faults.items():
            return failed(detail=f"with {corners[number].change}, in the engine {fault}"), set()
        return step, set()

    def _outputs(self, trial: Trial, feeds: Tensors) -> Tensors:
        return trial.as_original(self.tensorrt.run(feeds))

    def _run_copy(self, trial: Trial, file: ModelFile, inputs: Sequence[Tensors]) -> list[Tensors]:
        """As an engine that is built like the trial's."""
        assert trial.plan is not None
        announce(f"building an engine with probes with {self.installation}")
        try:
            self.tensorrt.build(file, trial.plan)
            return [self.tensorrt.run(feeds) for feeds in inputs]
        except EngineFailure as failure:
            raise Unreplayable(f"an engine with probes fails: {failure}") from None

    def _differences(self, trial: Trial, outputs: Mapping[int, Tensors]) -> list[Difference]:
        """An FP32 engine that matches throughout needs no search for what to set apart."""
        for is_strict in (False,) if trial.file.reduced else (True, False):
            gaps = [
                g
                for n, got in outputs.items()
                for g in self.baseline.differences(n, got, is_strict)
            ]
            if not any(gap.exceeds(self._tolerance(trial.file)) for gap in gaps):
                break
        return gaps

    def _tolerance(self, file: ModelFile) -> Tolerance:
        return Tolerance(tolerance_for(self.runtime.settings, file), self._tolerances)

    def _why_not_run(self, file: ModelFile) -> str | None:
        unknown = self.baseline.unavailable or file.plugins
        return self.installation.cannot_run or ("there is no reference" if unknown else None)

    def _uses_tf32(self, trial: Trial) -> bool:
        return trial.plan is not None and trial.plan.tf32 and may_use_tf32(trial.file.model)

    def _excused(self, attempt: _Attempt, trial: Trial, gap: SupportGap, copy: str) -> _Attempt:
        """Only a failure that the gap cannot account for stands. `copy` says what was built."""
        build, run, node = attempt.build, attempt.run, attempt.node
        if build.status == "failed":
            stands = node is not None and gap.is_apart_from(node, attempt.unparsed)
            build = _qualified(build, stands, f"{copy}, " if copy else "", gap)
        elif build.status == "passed" and copy:
            build = _qualified(replace(build, detail=f"{build.detail} from {copy}"), False, "", gap)
        if run is not None and (run.status == "failed" or (copy and run.status == "passed")):
            reached = {trial.names.get(name, name) for name in gap.outputs}
            stands = run.status == "failed" and not reached.issuperset(attempt.differing)
            run = _qualified(run, stands, f"{copy}, " if copy else "", gap)
        return _Attempt(build, run)


def _qualified(step: Step, stands: bool, built: str, gap: SupportGap) -> Step:
    detail = f"for {built}{step.detail}" if built else step.detail
    if stands:
        return replace(step, detail=detail)
    return replace(step, status="inconclusive", detail=f"{detail}; {gap}", node=label(gap.nodes[0]))
