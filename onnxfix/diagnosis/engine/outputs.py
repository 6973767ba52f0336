"""Runs the engine, and decides from its outputs what to look for."""

import math
from dataclasses import replace

from onnxfix.diagnosis.conclusion import Conclusion, Culprit, Cure, Part, divergence
from onnxfix.diagnosis.engine.measurements import Measurement, measure, varies
from onnxfix.diagnosis.engine.tracing import Tracer
from onnxfix.diagnosis.figures import images, points
from onnxfix.diagnosis.precision.simulation import simulate_precision
from onnxfix.diagnosis.sampled_model import SampledModel
from onnxfix.diagnosis.survey import peaks, survey
from onnxfix.results.figures import Figures
from onnxfix.runtime.tensorrt.client import SPECIALISATION_ADVICE
from onnxfix.verification.compare import worst

_VARIES = "The engine's results vary from run to run, so the worst of several runs was examined."


def diagnose_engine(sampled: SampledModel) -> Conclusion:
    found = sampled.runtime.tensorrt.installation
    answer = Conclusion("engine", f"ran engines of {found} on {found.gpu} against onnxruntime")
    sampled, outputs = _first_wrong(sampled, answer.notes)
    measured = outputs
    gap = worst(tensor.gap for tensor in outputs.values())
    if any(tensor.wrong for tensor in outputs.values()):
        answer.notes.append(f"In the engine, {gap}.")
        tracer = Tracer(sampled, outputs)
        answer.culprit, measured = tracer.trace(), tracer.measured
    elif sampled.file.reduced:
        # An engine over the budget is a divergence, though its simulation may be just under it.
        simulated = min((t.noise / 2 for t in outputs.values() if t.differs), default=math.inf)
        answer = simulate_precision(sampled, min(simulated, sampled.tolerance))
        answer.notes.append(
            f"On {found.gpu}, {gap}, which is no more than simulation accounts for."
        )
        answer.culprit = answer.culprit or _misordered(sampled, list(outputs))
        return answer
    elif any(tensor.differs for tensor in outputs.values()):
        answer.culprit = _tf32(sampled, outputs)
    else:
        answer.notes.append(f"The engine's outputs agree (error {gap.error:.2g}).")
    if (misordered := _misordered(sampled, list(outputs))) and answer.culprit:
        answer.notes.append(f"Also, {misordered.divergence.detail}.")
    answer.culprit = answer.culprit or misordered
    errors = {name: tensor.gap.error for name, tensor in measured.items()}
    answer.figures = Figures(
        "The engine against onnxruntime, at the tensors that were probed.",
        points(sampled.graph, peaks(survey(sampled.sample(0))), errors),
        images(
            {name: tensor.expected[0] for name, tensor in outputs.items()},
            {name: tensor.actual[0] for name, tensor in outputs.items()},
        ),
    )
    return answer


def _first_wrong(
    sampled: SampledModel, notes: list[str]
) -> tuple[SampledModel, dict[str, Measurement]]:
    """The set of kernels that is wrong, or else the last, with its outputs."""
    for number, one in enumerate(sampled.for_each_set_of_kernels()):
        outputs = measure(one, is_built=number > 0)
        if varies(one):
            notes += [_VARIES] * (_VARIES not in notes)
            outputs = measure(one := replace(one, is_steady=False), is_built=True)
        if any(tensor.wrong for tensor in outputs.values()):
            notes += [SPECIALISATION_ADVICE] * (number > 0)
            break
    return one, outputs


def _tf32(sampled: SampledModel, outputs: dict[str, Measurement]) -> Culprit:
    tensor = max(outputs.values(), key=lambda item: (item.differs, item.gap.error))
    detail = f"{tensor.gap.description}, and simulated TF32 alone gives {tensor.noise:.2g}"
    cure = Cure("trtexec", tf32=False)
    if any(other.differs for other in measure(replace(sampled, tf32=False)).values()):
        detail += "; it stays with the builder's TF32 flag cleared"
        advice = "This is rounding, not a fault, and this TensorRT keeps it. Allow for it."
        cure = Cure("diagnose", ("--tolerance", f"{2 * tensor.gap.error:.1g}"))
    else:
        detail += "; it goes with TF32 off"
        advice = "This is rounding, not a fault. Give trtexec --noTF32 to trade speed for digits."
    value = sampled.graph.outputs[sampled.outputs.index(tensor.gap.output)]
    found = divergence(value, "tf32", detail, advice, tensor.gap.error)
    whole = Culprit(found, Part(sampled, list(sampled.graph)), cure)
    simulated = simulate_precision(sampled, tolerance=sampled.tolerance).culprit
    if simulated is None:
        return whole
    first = replace(simulated.divergence, detail=detail, advice=advice)
    return replace(whole, divergence=first, part=simulated.part)


def _misordered(sampled: SampledModel, bound: list[str]) -> Culprit | None:
    declared = [name for name in dict.fromkeys(sampled.outputs) if name in bound]
    moved = next((a for a, b in zip(declared, bound, strict=False) if a != b), None)
    if moved is None:
        return None
    detail = (
        f"{moved!r} is output {declared.index(moved)} of the model, and output "
        f"{bound.index(moved)} of the engine"
    )
    advice = "The values are right. Bind the outputs by name, not by position."
    value = sampled.graph.outputs[sampled.outputs.index(moved)]
    found = divergence(value, "output-order", detail, advice)
    return Culprit(found, Part(sampled, list(sampled.graph)), Cure("inspect"))
