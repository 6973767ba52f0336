"""Runs the original again, taking its decisions on the values that a candidate computed.

If those values are within the tolerance and the results then match, the two differ only by what
lay within the error of a threshold.
"""

import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import groupby

import numpy as np
import onnx_ir as ir

from onnxfix.graph import Array, all_values
from onnxfix.graph.io.load import load
from onnxfix.runtime.cpu import Session
from onnxfix.runtime.inputs.samples import Tensors
from onnxfix.runtime.model_file import ModelFile
from onnxfix.runtime.simulation.rounding import widen
from onnxfix.runtime.worker import WorkerDied, WorkerError
from onnxfix.verification.compare import (
    EXACT,
    Difference,
    Tolerance,
    difference,
    surplus,
    uninformative_outputs,
)
from onnxfix.verification.grading import Trial
from onnxfix.verification.original.baseline import Baseline
from onnxfix.verification.original.noise import Edit, Noise, NoiseMeter
from onnxfix.verification.original.relevance import Relevance
from onnxfix.verification.selections.decisions import Decision
from onnxfix.verification.selections.forcing import OPERAND, Forcing
from onnxfix.verification.selections.probing import Probing
from onnxfix.verification.selections.suppression import Margins

Runner = Callable[[ModelFile, Sequence[Tensors]], list[Tensors]]
"""Runs a copy of the candidate in onnxruntime or as an engine, or raises `Unreplayable`."""

# One score among thousands hardly moves the norm, so each may be only this many tolerances off.
_PEAK_FACTOR = 5
# A number that moves this far before it is rounded has not merely crossed a near threshold.
_HALF_A_STEP = 0.5
# A candidate may round the scores once more, and compute the overlaps in its own precision.
_STRICT_MARGINS, _FP32_MARGINS = Margins(EXACT, None), Margins(EXACT, 2**-20)
_FP16_MARGINS, _BF16_MARGINS = Margins(0.01, 2**-10), Margins(0.01, 2**-7)


class Unreplayable(Exception):
    """The message says why."""


class Replay:
    """`numbers` are the baseline's cases: every sample, then any variations. A gap's `sample` is a
    position in that list. Unless it `is_strict`, ties are open and what no task reads is set apart.
    """

    def __init__(
        self,
        baseline: Baseline,
        decisions: Sequence[Decision],
        numbers: Sequence[int],
        is_strict: bool,
    ) -> None:
        self._baseline, self._is_strict = baseline, is_strict
        self._relevance = Relevance() if is_strict else baseline.relevance
        self._feeds = [baseline.case(number)[0] for number in numbers]
        self.decisions = decisions
        self.expected: list[Tensors] = []
        self.gaps: list[Difference] = []

    def run(self, trial: Trial, runner: Runner) -> bool:
        """False if the candidate has none of the cuts. Keeps the decisions that were replayed."""
        model = load(trial.file.path)
        probing = Probing(model, trial.names, self.decisions)
        if not probing.decisions:
            return False
        self.decisions = probing.decisions
        self._forcing = Forcing(probing.decisions, probing.narrow, probing.shown)
        self._margins = _STRICT_MARGINS if self._is_strict else _margins_for(trial.file)
        self._cuts = {cut: decision for decision in self.decisions for cut in decision.cuts}
        with self._baseline.runtime.staged(model) as probed:
            results = runner(probed, self._feeds)
        try:
            results = [{**trial.as_original(got), **probing.read(got)} for got in results]
            if scaled := probing.scaled & self._cuts.keys():
                results = self._unscaled(results, scaled)
            session = self._open()
            for sample, outputs in enumerate(results):
                self._follow(session, sample, outputs, probing.shown)
        except WorkerError as error:
            raise Unreplayable(f"the original cannot be replayed: {error}") from None
        session.discard()
        with suppress(WorkerError):
            self._discount_inherited(results)
        return True

    def compare(self, feeds: Tensors, expected: Tensors, actual: Tensors) -> list[Difference]:
        gaps = self._relevance.differences(feeds, expected, actual)
        return [
            at_cut(self._cuts[g.output], g, expected, actual) if g.output in self._cuts else g
            for g in gaps
        ]

    def outputs(self, sample: int) -> Tensors:
        """What the original gave, without the cuts."""
        inner = self._cuts.keys() - self._baseline.expected[0].keys()
        return {name: array for name, array in self.expected[sample].items() if name not in inner}

    def differences(self, sample: int, actual: Tensors) -> list[Difference]:
        """For the outputs of a candidate without probes."""
        gaps = self.compare(self._feeds[sample], self.outputs(sample), actual)
        return [replace(gap, sample=sample) for gap in gaps]

    def tolerance(self, of_outputs: Tolerance) -> Tolerance:
        """A cut is held to that of the strictest output which depends on it."""
        own: dict[str, float] = {}
        for decision in self.decisions:
            for cut in decision.cuts:
                own[cut] = min(own.get(cut, math.inf), *map(of_outputs.of, decision.outputs))
        return Tolerance(of_outputs.general, {**own, **of_outputs.outputs})

    def noises(self, with_tf32: bool) -> list[Noise]:
        """Measured with the decisions held, so that a flipped one excuses nothing."""
        sampled = len(self._baseline.samples)
        meter = NoiseMeter(self._open, self._feeds, self.expected, sampled, self.compare)
        stepped = {name for decision in self._forcing.opaque for name in decision.outputs}
        return [
            *([meter.steady_tf32()] * with_tf32),
            *meter.own_noises(self._baseline.original.model, stepped),
        ]

    @property
    def has_evidence(self) -> bool:
        """Whether any cut holds something, and responds to the inputs."""
        first, *others = samples = self.expected[: len(self._baseline.samples)]
        return any(
            not others or any(difference("", first[cut], s.get(cut)).exceeds(EXACT) for s in others)
            for cut in (self._cuts.keys() & first.keys()) - {*uninformative_outputs(samples)}
        )

    def _unscaled(self, results: list[Tensors], cuts: set[str]) -> list[Tensors]:
        """The powers of two are told from the original's magnitudes. A wrong one can only fail."""

        def show(model: ir.Model) -> None:
            widen(model)
            found = (value for node in model.graph for value in node.outputs if value.name in cuts)
            model.graph.outputs.extend([value for value in found if not value.is_graph_output()])

        session = self._baseline.open(self._baseline.original, edit=show)
        shifts: dict[str, int] = {}
        for feeds, got in zip(self._feeds, results, strict=True):
            own = session.run(feeds) if len(shifts) < len(cuts) else {}
            for cut in (cuts - shifts.keys()) & got.keys():
                if (ours := _magnitude(own[cut])) and (theirs := _magnitude(got[cut])):
                    shifts[cut] = round(math.log2(ours / theirs))
        session.discard()
        return [
            {
                n: np.ldexp(a.astype(np.float32), shifts[n]) if n in shifts else a
                for n, a in got.items()
            }
            for got in results
        ]

    def _follow(self, session: Session, sample: int, probed: Tensors, shown: set[str]) -> None:
        if missing := shown - probed.keys():
            raise Unreplayable(f"tensor {min(missing)!r} could not be read")
        forced = self._forcing.feeds(probed, may_break_ties=not self._is_strict)
        feeds = self._feeds[sample] = {**self._feeds[sample], **forced}
        expected: Tensors = {}
        try:
            results = session.run(feeds)
        except WorkerDied:
            raise
        except WorkerError as error:  # the candidate's later tensors do not fit its earlier ones
            problem = f"comes from other selections than the original can make ({error})"
            gaps = [Difference(min(self.decisions[-1].outputs), math.inf, problem=problem)]
        else:
            expected = {name: a for name, a in results.items() if not name.startswith(OPERAND)}
            gaps = [
                Difference(
                    min(d.outputs), math.inf, problem=f"follows a NonMaxSuppression that {fault}"
                )
                for d, fault in self._forcing.unfair_choices(feeds, results, self._margins)
            ]
            gaps += self.compare(feeds, expected, probed)
            gaps += surplus(expected, probed, self._baseline.containers)
        self.expected.append(expected)
        self.gaps += (replace(gap, sample=sample) for gap in gaps)

    def _discount_inherited(self, results: list[Tensors]) -> None:
        """A cut may magnify the error of an earlier one, as the logarithm of a thin box's area
        does. So it is also computed from the candidate's earlier cuts, and the nearer counts."""
        inner = self._cuts.keys() - self._baseline.expected[0].keys()
        places = [n for n, g in enumerate(self.gaps) if g.output in inner and g.exceeds(EXACT)]
        if not places or len(self._cuts) == 1:
            return
        session = self._open(everywhere=True)
        for sample, group in groupby(places, lambda place: self.gaps[place].sample):
            staged, actual = session.run(self._feeds[sample]), results[sample]
            fresh = self.compare(self._feeds[sample], staged, actual)
            by_name = {gap.output: replace(gap, sample=sample) for gap in fresh}
            for place in group:
                gap = self.gaps[place]
                self.gaps[place] = min(gap, by_name[gap.output], key=lambda each: each.error)
        session.discard()

    def _open(
        self, edit: Edit | None = None, everywhere: bool = False, **options: object
    ) -> Session:
        def prepare(model: ir.Model) -> None:
            self._forcing.edit(model, everywhere)
            (edit or widen)(model)

        return self._baseline.open(self._baseline.original, edit=prepare, **options)


def at_cut(decision: Decision, gap: Difference, expected: Tensors, actual: Tensors) -> Difference:
    """A tensor that a decision is taken on is held to more than its norm."""
    error = max(gap.error, gap.peak / _PEAK_FACTOR)
    if decision.rounds and not gap.problem and expected[gap.output].size:
        with np.errstate(invalid="ignore"):
            moved = np.abs(expected[gap.output] - actual[gap.output]) >= _HALF_A_STEP
        error = max(error, float(moved.mean()))
    return replace(gap, error=error, read_by=decision.node.op_type)


def _margins_for(file: ModelFile) -> Margins:
    if not file.reduced:
        return _FP32_MARGINS
    has_bf16 = any(value.dtype == ir.DataType.BFLOAT16 for value in all_values(file.model.graph))
    return _BF16_MARGINS if has_bf16 else _FP16_MARGINS


def _magnitude(array: Array) -> float:
    return float(np.abs(array[np.isfinite(array)]).max(initial=0))
