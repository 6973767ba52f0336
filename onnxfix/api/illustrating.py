"""Measures what the HTML report draws for `apply` and `verify`, which costs two more runs."""

from pathlib import Path

from onnxfix.api.quiet import quietly
from onnxfix.diagnosis.against import on_same_inputs, paired_outputs, worst_sample
from onnxfix.diagnosis.bench import Bench, open_bench
from onnxfix.diagnosis.figures import images, points
from onnxfix.diagnosis.survey import peaks, survey
from onnxfix.diagnosis.twins import Side
from onnxfix.errors import InputError
from onnxfix.results import Result
from onnxfix.results.figures import Figures
from onnxfix.settings import Settings
from onnxfix.verification.child import WorkerError
from onnxfix.verification.detection import choose_target
from onnxfix.verification.rounding import simulate


@quietly()
def illustrate(result: Result, settings: Settings) -> Figures | None:
    if result.command not in ("apply", "verify") or settings.verify == "none":
        return result._figures
    original, candidate = result.original or result.model, result.output or result.model
    try:
        with open_bench(settings, choose_target(settings).target) as bench:
            return _measure(bench, Path(original), Path(candidate))
    except (InputError, WorkerError) as error:
        return Figures(f"Nothing could be measured: {error}")


def _measure(bench: Bench, original_path: Path, candidate_path: Path) -> Figures:
    original, _ = bench.specimen(original_path)
    if original_path == candidate_path:  # it was overwritten, or nothing was written
        ranges = peaks(survey(bench, original.sample(0)))
        return Figures(f"{original_path} on the CPU.", points(original.graph, ranges, {}))
    candidate = on_same_inputs(original, candidate_path)
    pairs = paired_outputs(original, candidate)
    number, expected, actual = worst_sample(bench, original, candidate, pairs, simulate)
    before = survey(bench, original.sample(number))
    after = survey(bench, candidate.sample(number), simulate)
    side = Side(candidate, after, before, bench.tolerance(original, candidate))
    # A step inside a rewritten block has nothing to be compared with.
    errors = {name: side.error(v) for name, v in side.values.items() if not side.lacks_twin(v)}
    namesakes = {name: name for name in side.values} | {b: a for a, b in pairs.items()}
    for name, old in namesakes.items():
        if name not in errors and name in after and old in before:
            errors[name] = before[old].distance(after[name])
    how = "in simulated reduced precision" if candidate.subject.reduced else "in onnxruntime"
    caption = f"The result {how} against the original, on the input where they differ most."
    return Figures(caption, points(candidate.graph, peaks(after), errors), images(expected, actual))
