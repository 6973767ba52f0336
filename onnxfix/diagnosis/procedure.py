"""Decides what to examine, from what the model is and what this machine can do."""

from onnxfix.diagnosis.builds.failures import diagnose_failure, failure_of
from onnxfix.diagnosis.builds.shapes import misnamed, misshapen
from onnxfix.diagnosis.conclusion import Conclusion
from onnxfix.diagnosis.engine.outputs import diagnose_engine
from onnxfix.diagnosis.models.comparison import compare_models
from onnxfix.diagnosis.precision.simulation import simulate_precision
from onnxfix.diagnosis.sampled_model import SampledModel
from onnxfix.errors import InputError
from onnxfix.graph import label, operator, walk
from onnxfix.progress import announce
from onnxfix.runtime.tensorrt.failures import EngineFailure
from onnxfix.targets.limit import violations
from onnxfix.verification.original.baseline import Baseline

_SUSPECTS_NAMED = 5


def diagnose_model(sampled: SampledModel, baseline: Baseline) -> Conclusion:
    if sampled.runtime.settings.precision and not sampled.file.reduced:
        _require_reference(baseline)
        return simulate_precision(sampled)
    found = sampled.runtime.tensorrt.installation
    if found.cannot_build is None:
        announce(f"comparing the shapes that {found} parses with onnxruntime's")
    if found.cannot_build is None and (culprit := misshapen(sampled)):
        return Conclusion(
            "build", f"compared the shapes that {found} parses with onnxruntime's", culprit
        )
    obstacle = found.cannot_run or baseline.unavailable
    if baseline.is_random or sampled.file.plugins:
        obstacle = obstacle or "the CPU cannot predict the outputs of random or plugin nodes"
    try:
        if obstacle is None:
            return diagnose_engine(sampled)
        failure = None if found.cannot_build else failure_of(sampled, run=False)
    except EngineFailure as error:
        failure = error
    if failure is not None and failure.phase != "parser" and (culprit := misnamed(sampled)):
        return Conclusion("build", f"{found} fails, so the inputs' axes were compared", culprit)
    if failure is not None:
        summary = f"shrank the model for as long as {found} failed on it in the same way"
        return Conclusion("build", summary, diagnose_failure(sampled, failure))
    _require_reference(baseline)
    answer = simulate_precision(sampled)
    built = "No engine was built" if found.cannot_build else f"{found} builds it, but no engine ran"
    answer.notes += [f"{built}: {obstacle}.", *_known_miscompilations(sampled)]
    return answer


def diagnose_pair(one: SampledModel, other: SampledModel, baseline: Baseline) -> Conclusion:
    """First in FP32, and if they agree there, in the reduced precision that either has."""
    _require_reference(baseline)
    answer = compare_models(one, other)
    for sampled in (one, other):
        if answer.culprit is None and sampled.file.reduced:
            answer = simulate_precision(sampled)
            answer.notes.append("Computed in FP32 throughout, the two models agree.")
    return answer


def _require_reference(baseline: Baseline) -> None:
    if baseline.unavailable:
        raise InputError(f"there is nothing to compare with: {baseline.unavailable}")


def _known_miscompilations(sampled: SampledModel) -> list[str]:
    notes = [
        f"Suspect {operator(node)} node {label(node)!r}: {sampled.runtime.target} {limit.reason}."
        for node in walk(sampled.graph)
        for limit in violations(node, sampled.runtime.target)
        if limit.silent
    ]
    return notes[:_SUSPECTS_NAMED]
