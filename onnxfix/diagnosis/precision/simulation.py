"""Diagnoses reduced precision, or TF32, with no GPU."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

import onnx_ir as ir

from onnxfix.diagnosis.conclusion import Conclusion
from onnxfix.diagnosis.figures import images, points
from onnxfix.diagnosis.pieces import computed
from onnxfix.diagnosis.precision.causes import RoundingCauses
from onnxfix.diagnosis.precision.naive_conversion import convert_naively
from onnxfix.diagnosis.sampled_model import SampledModel
from onnxfix.diagnosis.survey import peaks, survey
from onnxfix.precision.source import DTYPES
from onnxfix.progress import announce
from onnxfix.results.figures import Figures
from onnxfix.runtime.inputs.samples import Tensors
from onnxfix.runtime.simulation.rounding import simulate
from onnxfix.verification.audit import Audit, Harm, RuinedTensor
from onnxfix.verification.compare import worst_of_samples

_CONFIRMED_AT_ONCE = 8
_RUINED = 0.05


@dataclass(frozen=True)
class _Simulation:
    sampled: SampledModel
    conversion: str | None

    def convert(self, model: ir.Model) -> None:
        if self.conversion is not None:
            convert_naively(model, DTYPES[self.conversion])

    def edit(self, model: ir.Model) -> None:
        self.convert(model)
        simulate(model, tf32=True)

    def both(self, names: list[str]) -> tuple[list[Tensors], list[Tensors]]:
        return self.sampled.on_cpu(names), self.sampled.on_cpu(names, self.edit)

    def ruined_tensors(self) -> list[RuinedTensor]:
        audit, open_session = Audit(), partial(self.sampled.runtime.session, self.sampled.file)

        def instrument(model: ir.Model) -> None:
            self.convert(model)
            audit.instrument(model)

        session = open_session(edit=instrument)
        for feeds in self.sampled.samples:
            audit.record(session.run(feeds))
        session.discard()
        return audit.ruined_tensors(open_session, self.sampled.samples)

    def confirmed(self, ruined_tensors: list[RuinedTensor]) -> Iterator[tuple[RuinedTensor, int]]:
        """Those whose values really change, each with its worst sample. A mask may become -inf."""
        visible = computed(self.sampled.graph)
        for start in range(0, len(ruined_tensors), _CONFIRMED_AT_ONCE):
            batch = ruined_tensors[start : start + _CONFIRMED_AT_ONCE]
            exact, rounded = self.both([t.tensor for t in batch if t.tensor in visible])
            for ruined in batch:
                wanted = [{n: a for n, a in s.items() if n == ruined.tensor} for s in exact]
                number, gap = worst_of_samples(wanted, rounded)
                if gap.exceeds(_RUINED) or not wanted[0]:
                    yield ruined, number


def simulate_precision(sampled: SampledModel, tolerance: float | None = None) -> Conclusion:
    """By default TF32 alone is held to the same budget as reduced precision."""
    announce("simulating the precision")
    settings = sampled.runtime.settings
    conversion = None if sampled.file.reduced else settings.precision
    simulation = _Simulation(sampled, conversion)
    reduced = sampled.file.reduced or conversion is not None
    tolerance = tolerance or settings.budget
    what = "the model's own reduced precision" if reduced else "TF32, which TensorRT uses for FP32,"
    what = f"a plain {conversion.upper()} conversion" if conversion else what
    answer = Conclusion("simulation", f"simulated {what} on the CPU, not on a GPU")

    expected, actual = simulation.both(sampled.outputs)
    number, gap = worst_of_samples(expected, actual)
    ruined_tensors = simulation.ruined_tensors() if reduced else []
    ruined, number = next(simulation.confirmed(ruined_tensors), (None, number))
    one = sampled.sample(number)
    exact, rounded = survey(one), survey(one, simulation.edit)
    errors = {name: exact[name].distance(rounded[name]) for name in exact if name in rounded}
    causes = RoundingCauses(sampled, exact, errors, conversion, reduced)
    if ruined is not None:
        answer.culprit = causes.of_tensor(ruined)
    elif gap.exceeds(tolerance):
        answer.culprit = causes.behind(gap, tolerance)
    within = f", which is within {tolerance:g}" * (not gap.exceeds(tolerance))
    answer.notes.append(
        f"In simulation, {gap}{within}." if gap.error else "No output changes in simulation."
    )
    overflow = next((t for t in ruined_tensors if t.harm == Harm.OVERFLOW), None)
    if ruined is not None and overflow is not None and ruined.harm != Harm.OVERFLOW:
        answer.notes.append(f"Further on, {overflow}.")
    answer.figures = Figures(
        f"Simulation against FP32, on input {number + 1}. Magnitudes are those in FP32.",
        points(sampled.graph, peaks(exact), errors),
        images(expected[number], actual[number]),
    )
    return answer
