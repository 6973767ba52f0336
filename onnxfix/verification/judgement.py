"""Judges one run of a candidate: directly, or by a replay where its selections differ."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from onnxfix.progress import announce
from onnxfix.results import Level, Step
from onnxfix.runtime.inputs.samples import Tensors
from onnxfix.verification.compare import Difference, Tolerance, container_of, worst
from onnxfix.verification.grading import GROSS_ERROR, Trial, explanation, graded, unproved
from onnxfix.verification.original.baseline import Baseline
from onnxfix.verification.original.noise import Noise
from onnxfix.verification.selections.decisions import Decision, find_decisions
from onnxfix.verification.selections.replay import Replay, Runner, Unreplayable
from onnxfix.verification.selections.rows import reorderings

# Noise that accounts for more may be a flipped selection, which would excuse anything.
_SMOOTH_NOISE = 0.01


@dataclass
class Judgement:
    baseline: Baseline
    trial: Trial
    level: Level
    claim: str
    tolerance: Tolerance
    is_reduced: bool
    allows_for_tf32: bool = False

    def of(
        self,
        gaps: Sequence[Difference],
        runner: Runner,
        actual: Mapping[int, Tensors] | None = None,
    ) -> tuple[Step, dict[int, Difference]]:
        """The step for the samples, and the worst fault on each variation that has one.

        Probes may change an engine, so it also gives its own `actual` results for each case.
        """
        count = len(self.baseline.samples)
        sampled = [gap for gap in gaps if gap.sample < count]
        suspects = [gap for gap in sampled if self._is_suspect(gap)]
        faults = self._faults(
            [gap for gap in gaps if gap.sample >= count], self._limit, self.noises
        )
        is_open = any(map(self._follows_a_decision, [*self._empty, *(g.output for g in suspects)]))
        varied = [n for n, gap in faults.items() if self._follows_a_decision(gap.output)]
        if not (is_open or varied) or (actual is not None and self.is_plainly_wrong(sampled)):
            return self._direct(sampled), faults
        announce("replaying the selections")
        numbers = [*range(count), *varied]
        replay = Replay(self.baseline, self._decisions, numbers, self._is_strict)
        try:
            if not replay.run(self.trial, runner):
                return self._direct(sampled), faults
        except Unreplayable as error:
            return self._unreplayed(sampled, str(error)) if is_open else self._direct(
                sampled
            ), faults
        noises = replay.noises(self.allows_for_tf32)
        still_wrong = self._faults(replay.gaps, replay.tolerance(self._limit), noises)
        for place, number in list(enumerate(numbers))[count:]:
            is_tied = actual is None or self._is_tied(replay, place, actual[number], noises)
            if place not in still_wrong and is_tied:
                del faults[number]
        if not is_open:
            return self._direct(sampled), faults
        step = self._replayed(replay, sampled, noises)
        for number in dict.fromkeys(gap.sample for gap in suspects):
            if (
                actual
                and step.status == "passed"
                and not self._is_tied(replay, number, actual[number], noises)
            ):
                reason = "an engine with probes is right, but gives other results"
                step = self._unreplayed(sampled, reason)
        return step, faults

    def is_plainly_wrong(self, gaps: Sequence[Difference]) -> bool:
        """In an output that no selection can account for."""
        excess = (gap for gap in gaps if gap.exceeds(self.tolerance))
        apart = (gap for gap in excess if not self._follows_a_decision(gap.output))
        return any(
            gap.problem or not explanation(gap, self.tolerance, self.noises) for gap in apart
        )

    @cached_property
    def noises(self) -> list[Noise]:
        baseline, trial = self.baseline, self.trial
        own = baseline.noises if self._is_strict else baseline.relevant_noises
        return [baseline.tf32_noise(trial.file, trial.names), *own] if self.allows_for_tf32 else own

    @property
    def _is_strict(self) -> bool:
        return self.level == "reference" and not self.is_reduced

    @property
    def _limit(self) -> Tolerance:
        """For the variations."""
        return self.tolerance.at_least(GROSS_ERROR) if self.is_reduced else self.tolerance

    @cached_property
    def _decisions(self) -> list[Decision]:
        original, adapter = self.baseline.original, self.baseline.adapter
        is_in_parts = adapter is not None and adapter.batch is not None
        return [] if is_in_parts or original.plugins else find_decisions(original.model)

    @cached_property
    def _empty(self) -> list[str]:
        first, *others = self.baseline.expected
        return [n for n in first if not any(s[n].size for s in (first, *others) if n in s)]

    def _follows_a_decision(self, output: str) -> bool:
        names = {output, container_of(output)}
        return any(not names.isdisjoint(decision.outputs) for decision in self._decisions)

    def _is_suspect(self, gap: Difference) -> bool:
        return gap.exceeds(self.tolerance) and (
            gap.error > _SMOOTH_NOISE or not explanation(gap, self.tolerance, self.noises)
        )

    def _faults(
        self, gaps: Sequence[Difference], limit: Tolerance, noises: Sequence[Noise]
    ) -> dict[int, Difference]:
        """On the variations, where a rounded index may be all of a small output."""
        faults: dict[int, Difference] = {}
        for gap in gaps:
            counts = gap.sample >= len(self.baseline.samples) and not (
                self.is_reduced and gap.discrete
            )
            if counts and gap.exceeds(limit) and not explanation(gap, limit, noises):
                faults[gap.sample] = worst([faults.get(gap.sample, gap), gap])
        return faults

    def _direct(self, gaps: list[Difference]) -> Step:
        return graded(
            self.baseline, self.level, self.trial, gaps, self.tolerance, self.claim, self.noises
        )

    def _unreplayed(self, gaps: list[Difference], reason: str) -> Step:
        """An engine that differs only after a selection is then neither proved nor refuted."""
        suspects = list(filter(self._is_suspect, gaps))
        if self.level != "run" or not suspects:
            return self._direct(gaps)
        detail = f"{worst(suspects)}, which a borderline selection may cause; {reason}"
        return Step(level=self.level, status="inconclusive", detail=detail)

    def _replayed(self, replay: Replay, direct: list[Difference], noises: list[Noise]) -> Step:
        gaps = [gap for gap in replay.gaps if gap.sample < len(self.baseline.samples)]
        kinds = ", ".join(dict.fromkeys(op for d in replay.decisions for op in d.operators))
        claim = f"{self.claim}, both before its selections ({kinds}) and when they are replayed"
        if empty := list(filter(self._follows_a_decision, self._empty)):
            claim = f"{self.claim} before its selections ({kinds})"
        tolerance = replay.tolerance(self.tolerance)
        step = graded(
            self.baseline,
            self.level,
            self.trial,
            gaps,
            tolerance,
            claim,
            noises,
            replay.has_evidence,
        )
        if step.status == "failed":
            is_whole = len(replay.decisions) == len(self._decisions)
            is_nearer = self.tolerance.share(direct) < tolerance.share(gaps)
            if not is_whole or (is_nearer and self._direct(direct).status == "failed"):
                return self._direct(direct)
            self.trial.shares[self.level] = tolerance.share(gaps)
            return replace(step, detail=f"with its selections replayed, {step.detail}")
        if step.status == "passed" and empty:
            unused = f"{', '.join(empty)} stayed empty, so the selection itself was not exercised"
            return replace(step, detail=f"{step.detail}; {unused}")
        if step.status == "passed":
            return replace(step, detail=f"{step.detail}; compared directly, {worst(direct)}")
        return step

    def _is_tied(self, replay: Replay, place: int, actual: Tensors, noises: list[Noise]) -> bool:
        """Whether the engine without probes has the replay's results too."""
        is_sample = place < len(self.baseline.samples)
        tolerance = self.tolerance if is_sample else self._limit
        selected = {n: a for n, a in replay.outputs(place).items() if self._follows_a_decision(n)}
        slack = max(
            self.tolerance.general, worst(g for g in replay.gaps if g.sample == place).error
        )
        return any(
            not unproved(replay.differences(place, rows), tolerance, noises)
            for rows in reorderings(selected, actual, slack)
        )
