"""`verify`: any two models, whoever made them."""

from dataclasses import replace
from typing import Unpack

import onnx_ir as ir

from onnxfix.api.quiet import quietly
from onnxfix.api.sources import ModelSource, on_disk, source_name
from onnxfix.errors import InputError
from onnxfix.graph.io.load import load
from onnxfix.graph.io.stamp import recorded_reshaping
from onnxfix.results import Result, Verification
from onnxfix.runtime.model_file import ModelFile
from onnxfix.runtime.runtime import open_runtime
from onnxfix.runtime.tensorrt.detection import choose_target
from onnxfix.settings import Options, Settings, make_settings
from onnxfix.verification.verifier import Verifier


@quietly()
def verify(original: ModelSource, candidate: ModelSource, **options: Unpack[Options]) -> Result:
    """Prove that `candidate` computes what `original` does, as far as this machine allows."""
    settings = make_settings(options)
    if settings.verify == "none":
        raise InputError("--verify none leaves verify nothing to do")
    choice = choose_target(settings)
    with on_disk(original) as original_path, on_disk(candidate) as candidate_path:
        first, second = (ModelFile(path, load(path)) for path in (original_path, candidate_path))
        notes = _restrictions(first.model, second.model)
        with open_runtime(settings, choice.target) as runtime:
            verifier = Verifier(runtime, first, second, second if notes else None)
            verification = verifier.verify(second, exact=False).verification
    verification = replace(verification, notes=(*notes, *verification.notes))
    proved = verification.level != "none" and not falls_short(verification, settings)
    return replace(
        choice.result("verify", source_name(candidate)),
        original=source_name(original),
        verification=verification,
        exit_code=int(not proved),
    )


def _restrictions(original: ir.Model, candidate: ir.Model) -> list[str]:
    """What onnxfix did to the candidate's inputs, which the comparison follows."""
    before, after = recorded_reshaping(original), recorded_reshaping(candidate)
    notes = [f"Input {r.old!r} is now {r.new!r}." for r in after.renamed[len(before.renamed) :]]
    notes += [
        f"Input {n!r} was compared only at its bound value."
        for n in after.bound
        if n not in before.bound
    ]
    notes += [
        f"{n!r} was compared only at {size}."
        for n, size in after.frozen.items()
        if n not in before.frozen
    ]
    if after.batch and not before.batch:
        notes.append(f"The original ran on each batch in parts of {after.batch.size}.")
    return notes


def falls_short(verification: Verification, settings: Settings) -> bool:
    """Whether a step failed, or a level that was asked for by name was not reached."""
    named = settings.verify not in ("auto", "none")
    return verification.failure is not None or (named and verification.level != settings.verify)
