"""`inspect`: the engine's bindings, layers and fusions."""

from contextlib import suppress
from typing import Unpack

from onnxfix.api.own_command import onnxfix_command
from onnxfix.api.quiet import quietly
from onnxfix.api.sources import ModelSource, on_disk, source_name
from onnxfix.diagnosis.bench import open_bench
from onnxfix.diagnosis.engine import EngineFailure
from onnxfix.diagnosis.layers import inspect_engine, inspect_network
from onnxfix.errors import InputError
from onnxfix.results import Finding, Result
from onnxfix.settings import Options, make_settings
from onnxfix.verification.detection import choose_target


@quietly()
def inspect(model: ModelSource, **options: Unpack[Options]) -> Result:
    """Build the model as it is, and describe the engine in `Result.inspection`.

    A model that does not build has a finding, and its parsed network is described instead.
    """
    settings = make_settings(options)
    choice = choose_target(settings)
    result = choice.result("inspect", source_name(model))
    with on_disk(model) as path, open_bench(settings, choice.target) as bench:
        specimen, _ = bench.specimen(path)
        engine, loaded = bench.engine, specimen.subject.model
        if reason := engine.installation.cannot_build:
            raise InputError(f"inspect needs TensorRT: {reason}")
        try:
            result.inspection = inspect_engine(engine, loaded, specimen.profile)
        except EngineFailure as failure:
            result.findings = [Finding(rule="unsupported", message=str(failure))]
            result.next_command = onnxfix_command("diagnose", result.model, [], settings)
            result.exit_code = 1
            if failure.stage != "parser":
                with suppress(EngineFailure):
                    engine.parse(loaded)
                    result.inspection = inspect_network(
                        engine, loaded, f"the {failure.stage} fails"
                    )
    return result
