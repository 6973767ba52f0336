"""`diagnose`: the first node at which two executions part, the cause and the cure."""

from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any, Unpack

import onnx

from onnxfix.api.next_command import build_command
from onnxfix.api.overlap import Output, inputs_of, refuse_overlaps
from onnxfix.api.own_command import SHAPE_OPTIONS, onnxfix_command
from onnxfix.api.quiet import quietly
from onnxfix.api.shell import operand
from onnxfix.api.sources import ModelSource, on_disk, source_name
from onnxfix.diagnosis.conclusion import Conclusion, Culprit, Cure
from onnxfix.diagnosis.models.comparison import on_same_inputs
from onnxfix.diagnosis.procedure import diagnose_model, diagnose_pair
from onnxfix.diagnosis.repro import companions, write_repro
from onnxfix.diagnosis.sampled_model import SampledModel
from onnxfix.errors import InputError
from onnxfix.files import prepare_destination
from onnxfix.formats import MODEL_SUFFIXES
from onnxfix.graph.io.load import load
from onnxfix.graph.io.publish import Sources, sources_of
from onnxfix.progress import announce, narrating
from onnxfix.results import Result
from onnxfix.results.diagnosis import Diagnosis, Repro
from onnxfix.runtime.model_file import ModelFile
from onnxfix.runtime.runtime import Runtime, open_runtime
from onnxfix.runtime.tensorrt.detection import choose_target
from onnxfix.runtime.tensorrt.plan import plan_build
from onnxfix.runtime.worker import WorkerError
from onnxfix.settings import Options, PathLike, make_settings
from onnxfix.verification.compare import uninformative_outputs
from onnxfix.verification.original.baseline import Baseline
from onnxfix.version import __version__


@quietly()
@narrating()
def diagnose(
    model: ModelSource,
    against: ModelSource | None = None,
    *,
    repro: PathLike | None = None,
    **options: Unpack[Options],
) -> Result:
    """Find the first node at which an engine, or the model `against`, parts from `model`.

    The model is examined as it is, with no rule applied. With no GPU, the build and the simulated
    precision are. `repro` is where to write the smallest model that shows the fault.
    """
    settings = make_settings(options)
    outputs = outputs_of_diagnose(repro)
    refuse_overlaps(outputs, inputs_of([model, against], vars(settings)))
    choice = choose_target(settings)
    if against is not None and settings.precision:
        settings = replace(settings, precision=None)  # two models are compared as they are
    names = [source_name(source) for source in (model, against) if source is not None]
    for output in outputs:
        prepare_destination(output.path)
    destination = None if repro is None else Path(repro)
    result = choice.result("diagnose", names[0])
    result.original = names[1] if against is not None else None
    with (
        on_disk(model) as path,
        nullcontext() if against is None else on_disk(against) as other,
        open_runtime(settings, choice.target) as runtime,
    ):
        sources = sources_of(path, other or path) if destination else {}
        answer = _examine(runtime, path, other)
        builds, written = runtime.builds, None
        if (culprit := answer.culprit) is not None:
            holder = names[0] if culprit.part.sampled.file.path == path else names[-1]
            result.first_divergence = replace(culprit.divergence, model=holder)
            if not _was_run(culprit.cure, runtime, destination):
                result.next_command, result.next_note = _cure(runtime, culprit, holder)
            written = _reproduce(runtime, answer, destination, sources) if destination else None
        elif destination is not None:
            answer.notes.append("There is no fault to reproduce, so nothing was written.")
    result.diagnosis = Diagnosis(
        method=answer.method,
        summary=answer.summary,
        builds=builds,
        notes=tuple(answer.notes),
        repro=written,
    )
    result._figures, result.exit_code = answer.figures, int(culprit is not None)
    return result


def outputs_of_diagnose(repro: PathLike | None) -> list[Output]:
    if repro is None:
        return []
    if (path := Path(repro)).suffix.lower() not in MODEL_SUFFIXES:
        raise InputError(f"--repro {path}: the name must end in .onnx or .onnxtxt")
    return [Output(path, "--repro"), *(Output(file, "--repro's") for file in companions(path))]


def _examine(runtime: Runtime, path: Path, against: Path | None) -> Conclusion:
    baseline = Baseline(runtime, ModelFile(path, load(path)))
    sampled = SampledModel.of(baseline)
    try:
        if against is None:
            answer = diagnose_model(sampled, baseline)
        else:
            answer = diagnose_pair(sampled, on_same_inputs(sampled, against), baseline)
    except WorkerError as error:
        raise InputError(f"{against or path} cannot be run on the CPU: {error}") from None
    kind = "real" if baseline.real_count else "generated"
    answer.summary += f", on {len(baseline.samples)} {kind} input(s)" * (answer.method != "build")
    answer.notes += baseline.notes
    if answer.culprit is None and (blank := uninformative_outputs(baseline.expected)):
        answer.notes.append(f"Inconclusive, being all zero, empty or NaN: {', '.join(blank)}.")
    return answer


def _reproduce(runtime: Runtime, answer: Conclusion, path: Path, sources: Sources) -> Repro:
    """Writes the files, and diagnoses them as the printed command would."""
    assert answer.culprit is not None
    announce(f"writing {path}, and diagnosing it")
    inputs, other = companions(path)
    between_models = answer.method == "models"
    no_shapes: dict[str, Any] = {option: {} for option in SHAPE_OPTIONS}
    again = replace(
        runtime,
        settings=replace(runtime.settings, inputs=(inputs,), data_loader_script=None, **no_shapes),
    )
    for culprit in _on_each_sample(answer.culprit):
        nodes, notes = write_repro(culprit, path, between_models, sources)
        answer.notes += notes
        try:
            found = _examine(again, path, other if between_models else None).culprit
        except InputError:
            found = None
        if fails := found is not None and found.divergence.cause == culprit.divergence.cause:
            break
    flags = [f"--against={other}"] if between_models else []
    return Repro(
        model=str(path),
        inputs=str(inputs),
        nodes=nodes,
        still_fails=fails,
        command=onnxfix_command("diagnose", str(path), flags, again.settings),
        versions=_versions(runtime, uses_tensorrt=not between_models),
    )


def _on_each_sample(culprit: Culprit) -> list[Culprit]:
    """A fault between two models is on one sample already."""
    part = culprit.part
    samples = map(part.sampled.sample, range(len(part.sampled.samples)))
    return [replace(culprit, part=replace(part, sampled=one)) for one in samples]


def _versions(runtime: Runtime, uses_tensorrt: bool) -> str:
    onnxruntime = runtime.cpu.call("probe", runtime.settings.timeout)["version"]
    parts = [f"onnxfix {__version__}", f"onnx {onnx.__version__}", f"onnxruntime {onnxruntime}"]
    if uses_tensorrt and (found := runtime.tensorrt.installation).version:
        parts += [str(found), found.gpu or "no GPU"]
    return ", ".join(parts)


def _was_run(cure: Cure | None, runtime: Runtime, repro: Path | None) -> bool:
    """Whether the command would only repeat this run."""
    if cure is None or cure.verb != "diagnose":
        return False
    flag, value = cure.flags
    if flag == "--repro":
        return repro is not None
    return float(value) <= (runtime.settings.tolerance or 0)


def _cure(runtime: Runtime, culprit: Culprit, model: str) -> tuple[str | None, str | None]:
    """The command, and a note on it."""
    if (cure := culprit.cure) is None:
        return None, None
    sampled, flags = culprit.part.sampled, list(cure.flags)
    if cure.verb == "trtexec":
        graph, libraries = sampled.file.model, runtime.tensorrt.installation.libraries
        plan = plan_build(graph, sampled.profile, libraries, cure.tf32)
        return build_command(model, graph, plan, runtime.target)
    if cure.verb == "apply":
        flags = ["-o", operand(f"{Path(model).with_suffix('')}.fixed.onnx"), *flags]
    return onnxfix_command(cure.verb, model, flags, runtime.settings), None
