"""Plans, converts and verifies, and promotes to FP32 what verification finds fault with."""

import math
from functools import partial

import onnx_ir as ir

from onnxfix.graph import label
from onnxfix.graph.io.stamp import record_precision
from onnxfix.precision.calibration import measure_peaks
from onnxfix.precision.operators import data_inputs
from onnxfix.precision.plan import Planner
from onnxfix.precision.retyping import retype
from onnxfix.precision.sensitivity import regions_to_promote
from onnxfix.precision.source import DTYPES, admit_bf16, source_of
from onnxfix.precision.summary import summarize
from onnxfix.progress import announce
from onnxfix.results.precision import PrecisionReport
from onnxfix.runtime.inputs.samples import user_samples
from onnxfix.runtime.runtime import Runtime
from onnxfix.runtime.tensorrt.weak_typing import shorten_pins
from onnxfix.runtime.worker import WorkerError
from onnxfix.targets import Target
from onnxfix.verification.audit import Harm, RuinedTensor
from onnxfix.verification.verifier import Verdict, Verifier

# The simulation must stay within this share of the budget: engines and other inputs differ.
_MARGIN = 0.7
# The search for regions tries few samples, so it aims a little lower.
_AIM = 0.6
_MAX_ROUNDS = 8
_HEADROOM_AFTER_OVERFLOW = 16


class PrecisionSearch:
    """Finds a mixed-precision plan within the budget. `model` is the result so far."""

    def __init__(
        self, model: ir.Model, precision: str, target: Target, repair: bool = False
    ) -> None:
        """A `repair` moves no node to 16 bits that was not there already."""
        announce("planning precision")
        self._precision, self._source = precision, source_of(model)
        if precision == "bf16":
            admit_bf16(self._source.model, target)
        self._planner = Planner(self._source.model, DTYPES[precision], target)
        if repair:
            self._planner.keep(n for n in self._planner.nodes if n not in self._source.was_narrow)
        self._samples = 0
        self._is_pinned = not target.has_strong_typing

    @property
    def report(self) -> PrecisionReport:
        return summarize(self._planner, self._plan, self._precision, self._samples)

    def calibrate(self, runtime: Runtime, original: ir.Model) -> None:
        """Only real samples count as evidence that a tensor is small."""
        if runtime.settings.has_samples and self._precision == "fp16":
            announce("measuring ranges")
            samples = user_samples(runtime.settings, original)
            self._planner.peaks, self._samples = measure_peaks(runtime, self._source.model, samples)

    def apply_plan(self) -> None:
        self._plan = self._planner.plan()
        self.model, self._origins = retype(self._source.model, self._plan, self._source.interface)
        record_precision(self.model, self._precision)
        if self._is_pinned:
            shorten_pins(self.model)

    def convert_within_budget(self, verifier: Verifier) -> Verdict:
        self.apply_plan()
        for rounds_left in reversed(range(_MAX_ROUNDS)):
            with verifier.runtime.staged(self.model) as candidate:
                verdict = verifier.verify(candidate, exact=False, up_to="reference")
                if rounds_left and self._improve(verdict, verifier):
                    continue
                if verdict.failed is None:
                    verdict = verifier.verify(candidate, exact=False)
            if (
                verdict.failed is None
                or not rounds_left
                or not self._after_engine(verdict, verifier)
            ):
                break
        return verdict

    def _improve(self, verdict: Verdict, verifier: Verifier) -> bool:
        """Whether the simulation led to a new plan."""
        if verdict.ruined_tensors and self._mend(verdict.ruined_tensors[0], verifier):
            return True
        step, budget = verdict.verification.steps[0], verifier.settings.budget
        error = step.error if step.error is not None else math.inf if verdict.failed else 0
        # Beyond the budget a step can only pass on quantisation's noise, which no promotion cures.
        if error <= _MARGIN * budget or (error > budget and verdict.failed is None):
            return False
        return self._cut_error(verifier, _AIM * budget / min(error, 1))

    def _after_engine(self, verdict: Verdict, verifier: Verifier) -> bool:
        failure = verdict.verification.failure
        assert failure is not None
        if failure.level == "build":
            named = [node for node in self._plan.narrow if label(node) == failure.node]
            # TensorRT-RTX fails on some casts at a loop's boundary, and names no node.
            inner = [n for n in self._plan.narrow if n.graph is not self._source.model.graph]
            reasons = dict.fromkeys(named or inner, "TensorRT does not build it otherwise")
            return self._promote(reasons, even_all=True)
        if failure.level == "run" and failure.error is not None:
            return self._cut_error(verifier, _MARGIN * verifier.settings.budget / failure.error)
        return False

    def _mend(self, ruined: RuinedTensor, verifier: Verifier) -> bool:
        if ruined.harm == Harm.OVERFLOW and not self._planner.at_least:
            # Any input, even a generated one, is evidence that a tensor can be large.
            samples = verifier.baseline.samples
            peaks, _ = measure_peaks(verifier.runtime, self._source.model, samples)
            finite = {name: peak for name, peak in peaks.items() if math.isfinite(peak)}
            self._planner.at_least = {n: p * _HEADROOM_AFTER_OVERFLOW for n, p in finite.items()}
            self.apply_plan()
            return True
        node = self._origins.get(ruined.tensor)
        if node is None or (ruined.harm == Harm.LOST_DIGITS and node.op_type not in ("Add", "Sub")):
            return False  # the cause lies upstream, where the search for regions finds it
        sources = (value.producer() for value in data_inputs(node).values())
        nodes = [
            *(n for n in sources if n in self._plan.narrow and ruined.harm != Harm.OVERFLOW),
            node,
        ]
        reason = f"{ruined.tensor!r} {ruined.harm} ({ruined.evidence})"
        return self._promote(dict.fromkeys(filter(None, nodes), reason))

    def _cut_error(self, verifier: Verifier, keep: float) -> bool:
        if not self._plan.narrow:
            return False
        try:
            with verifier.runtime.staged(self._source.model) as source:
                open_session = partial(verifier.runtime.session, source)
                regions = regions_to_promote(
                    self._plan, open_session, verifier.baseline.samples, keep
                )
        except WorkerError:
            return False
        reason = "rounding there alone gives an error of {:.2g}"
        return self._promote({n: reason.format(r.error) for r in regions for n in r.nodes})

    def _promote(self, reasons: dict[ir.Node, str], even_all: bool = False) -> bool:
        """Move nodes to FP32. Without `even_all`, it refuses to leave no 16-bit node."""
        before = self._planner.promoted
        self._planner.promoted = before | reasons
        if not reasons or not (even_all or self._planner.plan().narrow):
            self._planner.promoted = before
            return False
        self.apply_plan()
        return True
