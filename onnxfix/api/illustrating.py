"""Measures what the HTML report draws for `apply` and `verify`, which costs two more runs."""

from dataclasses import replace
from pathlib import Path

from onnxfix.api.quiet import quietly
from onnxfix.diagnosis.figures import images, points
from onnxfix.diagnosis.models.comparison import on_same_inputs, paired_outputs, worst_sample
from onnxfix.diagnosis.models.pairing import Side
from onnxfix.diagnosis.sampled_model import SampledModel
from onnxfix.diagnosis.survey import peaks, survey
from onnxfix.errors import InputError
from onnxfix.graph.io.load import load
from onnxfix.graph.io.stamp import recorded_reshaping
from onnxfix.results import Result
from onnxfix.results.figures import Figures
from onnxfix.runtime.model_file import ModelFile
from onnxfix.runtime.runtime import Runtime, open_runtime
from onnxfix.runtime.simulation.rounding import simulate
from onnxfix.runtime.tensorrt.detection import choose_target
from onnxfix.runtime.worker import WorkerError
from onnxfix.settings import Settings
from onnxfix.verification.compare import tolerance_for
from onnxfix.verification.original.baseline import Baseline


@quietly()
def illustrate(result: Result, settings: Settings) -> Figures | None:
    if result.command not in ("apply", "verify") or settings.verify == "none":
        return result._figures
    original, candidate = result.original or result.model, result.output or result.model
    try:
        with open_runtime(settings, choose_target(settings).target) as runtime:
            return _measure(runtime, Path(original), Path(candidate))
    except (InputError, WorkerError) as error:
        return Figures(f"Nothing could be measured: {error}")


def _sampled(runtime: Runtime, *paths: Path) -> tuple[SampledModel, SampledModel]:
    """Where the batch was freed, both get one part of it."""
    first, second = (ModelFile(path, load(path)) for path in paths)
    is_reshaped = recorded_reshaping(first.model) != recorded_reshaping(second.model)
    baseline = Baseline(runtime, first, reshaped=second if is_reshaped else None)
    original = SampledModel.of(baseline)
    if (adapter := baseline.adapter) is None:
        return original, on_same_inputs(original, second.path)
    parts = [next(adapter.parts(sample)) for sample in original.samples]
    adapted = [adapter.for_original(part) for part in parts]
    return replace(original, samples=adapted), replace(original, file=second, samples=parts)


def _measure(runtime: Runtime, original_path: Path, candidate_path: Path) -> Figures:
    if original_path == candidate_path:  # it was overwritten, or nothing was written
        original = SampledModel.of(Baseline(runtime, ModelFile(original_path, load(original_path))))
        ranges = peaks(survey(original.sample(0)))
        return Figures(f"{original_path} on the CPU.", points(original.graph, ranges, {}))
    original, candidate = _sampled(runtime, original_path, candidate_path)
    pairs = paired_outputs(original, candidate)
    number, expected, actual = worst_sample(original, candidate, pairs, simulate)
    before = survey(original.sample(number))
    after = survey(candidate.sample(number), simulate)
    tolerance = tolerance_for(runtime.settings, original.file, candidate.file)
    side = Side(candidate, after, before, tolerance)
    # A step inside a rewritten block has nothing to be compared with.
    errors = {name: side.error(v) for name, v in side.values.items() if not side.is_unpaired(v)}
    namesakes = {name: name for name in side.values} | {b: a for a, b in pairs.items()}
    for name, old in namesakes.items():
        if name not in errors and name in after and old in before:
            errors[name] = before[old].distance(after[name])
    how = "in simulated reduced precision" if candidate.file.reduced else "in onnxruntime"
    caption = f"The result {how} against the original, on the input where they differ most."
    return Figures(caption, points(candidate.graph, peaks(after), errors), images(expected, actual))
