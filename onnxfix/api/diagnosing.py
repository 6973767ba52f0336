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
from onnxfix.diagnosis.against import on_same_inputs
from onnxfix.diagnosis.bench import Bench, open_bench
from onnxfix.diagnosis.case import Case, Fault
from onnxfix.diagnosis.procedure import diagnose_model, diagnose_pair
from onnxfix.diagnosis.repro import companions, write_repro
from onnxfix.errors import InputError
from onnxfix.files import prepare_destination
from onnxfix.formats import MODEL_SUFFIXES
from onnxfix.graph.publish import Sources, sources_of
from onnxfix.results import Result
from onnxfix.results.diagnosis import Diagnosis, Repro
from onnxfix.settings import Options, PathLike, make_settings
from onnxfix.verification.child import WorkerError
from onnxfix.verification.compare import uninformative_outputs
from onnxfix.verification.detection import choose_target
from onnxfix.verification.plan import plan_build
from onnxfix.version import __version__


@quietly()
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
        open_bench(settings, choice.target) as bench,
    ):
        sources = sources_of(path, other or path) if destination else {}
        case = _examine(bench, path, other)
        builds, written = bench.engine.builds, None
        if (fault := case.fault) is not None:
            holder = names[0] if fault.part.specimen.subject.path == path else names[-1]
            result.first_divergence = replace(fault.divergence, model=holder)
            result.next_command, result.next_note = _cure(bench, fault, holder)
            written = _reproduce(bench, case, destination, sources) if destination else None
        elif destination is not None:
            case.notes.append("There is no fault to reproduce, so nothing was written.")
    result.diagnosis = Diagnosis(
        method=case.method,
        summary=case.summary,
        builds=builds,
        notes=tuple(case.notes),
        repro=written,
    )
    result._figures, result.exit_code = case.figures, int(fault is not None)
    return result


def outputs_of_diagnose(repro: PathLike | None) -> list[Output]:
    if repro is None:
        return []
    if (path := Path(repro)).suffix.lower() not in MODEL_SUFFIXES:
        raise InputError(f"--repro {path}: the name must end in .onnx or .onnxtxt")
    return [Output(path, "--repro"), *(Output(file, "--repro's") for file in companions(path))]


def _examine(bench: Bench, path: Path, against: Path | None) -> Case:
    specimen, baseline = bench.specimen(path)
    try:
        if against is None:
            case = diagnose_model(bench, specimen, baseline)
        else:
            case = diagnose_pair(bench, specimen, on_same_inputs(specimen, against), baseline)
    except WorkerError as error:
        raise InputError(f"{against or path} cannot be run on the CPU: {error}") from None
    kind = "real" if baseline.real_count else "generated"
    case.summary += f", on {len(baseline.samples)} {kind} input(s)" * (case.method != "build")
    case.notes += baseline.notes
    if case.fault is None and (blank := uninformative_outputs(baseline.expected)):
        case.notes.append(f"Inconclusive, being all zero, empty or NaN: {', '.join(blank)}.")
    return case


def _reproduce(bench: Bench, case: Case, path: Path, sources: Sources) -> Repro:
    """Writes the files, and diagnoses them as the printed command would."""
    assert case.fault is not None
    inputs, other = companions(path)
    between_models = case.method == "models"
    no_shapes: dict[str, Any] = {option: {} for option in SHAPE_OPTIONS}
    again = replace(bench, settings=replace(bench.settings, inputs=(inputs,), **no_shapes))
    for fault in _on_each_sample(case.fault):
        nodes, notes = write_repro(bench, fault, path, between_models, sources)
        case.notes += notes
        try:
            found = _examine(again, path, other if between_models else None).fault
        except InputError:
            found = None
        if fails := found is not None and found.divergence.cause == fault.divergence.cause:
            break
    flags = [f"--against={other}"] if between_models else []
    return Repro(
        model=str(path),
        inputs=str(inputs),
        nodes=nodes,
        still_fails=fails,
        command=onnxfix_command("diagnose", str(path), flags, again.settings),
        versions=_versions(bench, uses_tensorrt=not between_models),
    )


def _on_each_sample(fault: Fault) -> list[Fault]:
    """A fault between two models is on one sample already."""
    part = fault.part
    samples = map(part.specimen.sample, range(len(part.specimen.samples)))
    return [replace(fault, part=replace(part, specimen=one)) for one in samples]


def _versions(bench: Bench, uses_tensorrt: bool) -> str:
    runtime = bench.cpu.call("probe", bench.settings.timeout)["version"]
    parts = [f"onnxfix {__version__}", f"onnx {onnx.__version__}", f"onnxruntime {runtime}"]
    if uses_tensorrt and (found := bench.engine.installation).version:
        parts += [str(found), found.gpu or "no GPU"]
    return ", ".join(parts)


def _cure(bench: Bench, fault: Fault, model: str) -> tuple[str | None, str | None]:
    """The command, and a note on it."""
    if (cure := fault.cure) is None:
        return None, None
    specimen, flags = fault.part.specimen, list(cure.flags)
    if cure.verb == "trtexec":
        graph, libraries = specimen.subject.model, bench.engine.installation.libraries
        plan = plan_build(graph, specimen.profile, libraries, tf32="--noTF32" not in flags)
        return build_command(model, graph, plan, bench.target)
    if cure.verb == "apply":
        flags = ["-o", operand(f"{Path(model).with_suffix('')}.fixed.onnx"), *flags]
    return onnxfix_command(cure.verb, model, flags, bench.settings), None
