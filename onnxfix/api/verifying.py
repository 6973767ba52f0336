"""`verify`: any two models, whoever made them."""

from dataclasses import replace
from typing import Unpack

from onnxfix.api.quiet import quietly
from onnxfix.api.sources import ModelSource, on_disk, source_name
from onnxfix.errors import InputError
from onnxfix.graph.io.load import load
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
        with open_runtime(settings, choice.target) as runtime:
            verification = Verifier(runtime, first, second).verify(second, exact=False).verification
    proved = verification.level != "none" and not falls_short(verification, settings)
    return replace(
        choice.result("verify", source_name(candidate)),
        original=source_name(original),
        verification=verification,
        exit_code=int(not proved),
    )


def falls_short(verification: Verification, settings: Settings) -> bool:
    """Whether a step failed, or a level that was asked for by name was not reached."""
    named = settings.verify not in ("auto", "none")
    return verification.failure is not None or (named and verification.level != settings.verify)
