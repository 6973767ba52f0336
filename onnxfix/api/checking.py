"""`check`: what `apply` would change, and what it could not."""

from dataclasses import replace
from typing import Unpack

from onnxfix.api.quiet import quietly
from onnxfix.api.rewriting import changes_in, has_errors, invalid_onnx, make_rewriter
from onnxfix.api.sources import ModelSource, on_disk, source_name
from onnxfix.graph.io.load import load
from onnxfix.precision.hazards import hazards
from onnxfix.results import Result
from onnxfix.runtime.tensorrt.detection import choose_target
from onnxfix.settings import Options, make_settings


@quietly()
def check(model: ModelSource, **options: Unpack[Options]) -> Result:
    """Find a model's faults. Writes nothing, and neither runs it nor builds an engine."""
    settings = make_settings(options)
    choice = choose_target(settings)
    with on_disk(model) as path:
        rewriter = make_rewriter(path, load(path), settings, choice.target)
        outcome = rewriter.run()
        findings = [*changes_in(outcome), *outcome.findings, *invalid_onnx(outcome, settings)]
        findings += hazards(outcome.model, settings, choice.target)
    return replace(
        choice.result("check", source_name(model)),
        findings=findings,
        undone=rewriter.undone,
        exit_code=int(has_errors(findings) or bool(rewriter.undone)),
    )
