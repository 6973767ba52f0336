"""`inspect`: the engine's bindings, layers and fusions."""

from contextlib import suppress
from typing import Unpack

from onnxfix.api.own_command import onnxfix_command
from onnxfix.api.quiet import quietly
from onnxfix.api.sources import ModelSource, on_disk, source_name
from onnxfix.diagnosis.builds.layers import inspect_engine, inspect_network
from onnxfix.errors import InputError
from onnxfix.finding_kinds import FindingKind
from onnxfix.graph.io.load import load
from onnxfix.results import Result
from onnxfix.runtime.model_file import ModelFile
from onnxfix.runtime.runtime import open_runtime
from onnxfix.runtime.tensorrt.detection import choose_target
from onnxfix.runtime.tensorrt.failures import EngineFailure
from onnxfix.settings import Options, make_settings
from onnxfix.sizing.description import describe
from onnxfix.verification.original.baseline import Baseline


@quietly()
def inspect(model: ModelSource, **options: Unpack[Options]) -> Result:
    """Build the model as it is, and describe the engine in `Result.inspection`.

    A model that does not build has a finding, and its parsed network is described instead.
    """
    settings = make_settings(options)
    choice = choose_target(settings)
    result = choice.result("inspect", source_name(model))
    with on_disk(model) as path, open_runtime(settings, choice.target) as runtime:
        loaded, tensorrt = load(path), runtime.tensorrt
        baseline = Baseline(runtime, ModelFile(path, loaded))
        profile, result.dimensions = baseline.profile, describe(baseline.sizes.solution)
        if reason := tensorrt.installation.cannot_build:
            raise InputError(f"inspect needs TensorRT: {reason}")
        try:
            result.inspection = inspect_engine(runtime, loaded, profile)
        except EngineFailure as failure:
            result.findings = [FindingKind.UNSUPPORTED.finding(str(failure))]
            result.next_command = onnxfix_command("diagnose", result.model, [], settings)
            result.exit_code = 1
            if failure.phase != "parser":
                with suppress(EngineFailure):
                    runtime.parse(loaded)
                    reason = f"the {failure.phase} fails"
                    result.inspection = inspect_network(tensorrt, loaded, reason)
    return result
