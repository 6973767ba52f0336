"""`apply`: fix a model, write it, and say how to build it."""

import shutil
from dataclasses import replace
from pathlib import Path
from typing import Unpack

import onnx
import onnx_ir as ir

from onnxfix.api.fixing import fix
from onnxfix.api.next_command import build_command, polygraphy_command
from onnxfix.api.quiet import quietly
from onnxfix.api.rewriting import changes_in, has_errors
from onnxfix.api.sources import ModelSource, on_disk, source_name
from onnxfix.api.verifying import falls_short
from onnxfix.errors import InputError
from onnxfix.files import atomic_write, prepare_destination
from onnxfix.graph.load import external_files, is_text, load
from onnxfix.graph.save import MAX_INLINE_BYTES, large_bytes, save
from onnxfix.graph.serialize import to_proto
from onnxfix.graph.stamp import recorded_renames
from onnxfix.progress import announce
from onnxfix.results import Result
from onnxfix.rewrite.engine import Outcome
from onnxfix.settings import Options, PathLike, make_settings
from onnxfix.verification.detection import choose_target


@quietly()
def apply(
    model: ModelSource,
    output: PathLike | None = None,
    *,
    in_place: bool = False,
    **options: Unpack[Options],
) -> Result:
    """Fix a model and prove the result.

    It is written to `output`, or over `model` with `in_place`; with neither it is returned in
    `Result.proto`. A model that fails the comparison is neither written nor returned.
    """
    settings = make_settings(options)
    choice = choose_target(settings)
    target = choice.target
    if settings.precision == "bf16" and target.includes("8.5-8.6"):
        raise InputError(f"{target} has no BF16: choose --precision fp16, or a target from 10 on")
    result = choice.result("apply", source_name(model))
    if in_place and (output is not None or isinstance(model, onnx.ModelProto)):
        raise InputError("in_place needs the model's path, and no output")
    with on_disk(model) as path:
        announce("loading")
        loaded = load(path)
        destination = _destination(path, loaded, output, in_place)
        earlier_renames = len(recorded_renames(loaded))
        outcome, plan = fix(path, loaded, settings, choice, result)
        result.changes, result.findings = changes_in(outcome), outcome.findings
        result.renamed_outputs = recorded_renames(outcome.model)[earlier_renames:]
        failure = result.verification.failure
        if failure is None or failure.level == "build":
            announce("writing")
            _deliver(outcome, path, destination, in_place, result)
    unfinished = has_errors(result.findings) or bool(result.undone)
    result.exit_code = int(unfinished or falls_short(result.verification, settings))
    if result.output is not None and failure is None:
        build = (result.output, outcome.model, plan, target)
        result.next_command, result.next_note = build_command(*build)
        if result.precision is not None and target.is_weakly_typed:
            command = polygraphy_command(*build)
            result.precision = replace(result.precision, polygraphy_command=command)
    return result


def _destination(
    path: Path, model: ir.Model, output: PathLike | None, in_place: bool
) -> Path | None:
    if output is None and not in_place:
        if large_bytes(model) > MAX_INLINE_BYTES:
            raise InputError("the model is over 2 GB, which a ModelProto cannot hold: pass output")
        return None
    destination = path if output is None else Path(output)
    sources = (path, *external_files(model))
    if not in_place and destination.exists() and any(map(destination.samefile, sources)):
        raise InputError(f"{destination} is the input; pass --in-place to overwrite a model")
    prepare_destination(destination)
    return destination


def _deliver(
    outcome: Outcome, path: Path, destination: Path | None, in_place: bool, result: Result
) -> None:
    if destination is None:
        result.proto = to_proto(outcome.model)
        return
    result.output = str(destination)
    same_format = is_text(path) == is_text(destination) and not external_files(outcome.model)
    if outcome.rewrites or not (in_place or same_format):
        save(outcome.model, destination, in_place=in_place)
    elif not in_place:
        with path.open("rb") as source, atomic_write(destination) as file:
            shutil.copyfileobj(source, file)
