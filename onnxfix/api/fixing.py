"""The part of `apply` that rewrites, verifies, and undoes what is wrong."""

from dataclasses import replace
from functools import partial
from pathlib import Path

import onnx_ir as ir

from onnxfix.api.mixed_precision import convert_and_verify, convert_unverified
from onnxfix.api.rewriting import invalid_onnx, make_rewriter, unasked_repairs
from onnxfix.graph import runtime_inputs
from onnxfix.graph.io.load import load
from onnxfix.graph.io.stamp import record_rules
from onnxfix.progress import announce
from onnxfix.results import Result
from onnxfix.results.precision import PrecisionReport
from onnxfix.rewrite import Context
from onnxfix.rewrite.discovery import builtin_rules
from onnxfix.rewrite.runner import Outcome
from onnxfix.rewrite.undo import Rewriter
from onnxfix.runtime.inputs.generate import generate
from onnxfix.runtime.inputs.profile import Profile, profile_of_samples, profile_of_shapes
from onnxfix.runtime.inputs.samples import read_samples
from onnxfix.runtime.inputs.shape_inputs import shape_inputs
from onnxfix.runtime.inputs.sizes import requested_shapes, shape_ladder
from onnxfix.runtime.model_file import ModelFile
from onnxfix.runtime.runtime import open_runtime
from onnxfix.runtime.tensorrt.detection import TargetChoice
from onnxfix.runtime.tensorrt.plan import BuildPlan, plan_build
from onnxfix.settings import Settings, Shapes
from onnxfix.verification.grading import Mismatch
from onnxfix.verification.verifier import Verdict, Verifier


def fix(
    path: Path, model: ir.Model, settings: Settings, choice: TargetChoice, result: Result
) -> tuple[Outcome, BuildPlan]:
    target, plan, tf32 = choice.target, None, True
    requested = requested_shapes(model, settings)
    repairs = unasked_repairs(Context(model, target, settings))
    if settings.verify == "none":
        profile = _unverified_profile(model, settings, requested)
        rewriter = make_rewriter(path, model, settings, target)
        announce("rewriting")
        outcome = rewriter.run()
        outcome, result.precision = convert_unverified(outcome, path, settings, target)
    else:
        with open_runtime(settings, target) as runtime:
            verifier = Verifier(runtime, ModelFile(path, model))
            rewriter = make_rewriter(path, load(path), settings, target)
            outcome, verdict, result.precision = _fix_and_verify(rewriter, verifier)
            result.verification, plan = verdict.verification, verdict.plan
            profile, tf32 = verifier.baseline.profile, verifier.allows_tf32
    result.undone = rewriter.undone
    reported = {rewrite.rule for rewrite in outcome.rewrites}
    outcome.rewrites[:0] = [repair for repair in repairs if repair.rule not in reported]
    builds = result.verification.status("build") == "passed"
    for invalid in invalid_onnx(outcome, settings):
        outcome.findings.append(replace(invalid, severity="warning") if builds else invalid)
    if outcome.rewrites:
        record_rules(outcome.model, (rewrite.rule for rewrite in outcome.rewrites), target.name)
    return outcome, plan or plan_build(outcome.model, profile, choice.libraries, tf32)


def _unverified_profile(model: ir.Model, settings: Settings, requested: list[Shapes]) -> Profile:
    """The profile that verification would start from."""
    shapes: list[Shapes] = []
    vectors = []
    for sample in read_samples(settings.inputs, runtime_inputs(model)):
        shapes.append({name: array.shape for name, array in sample.items()})
        vectors.append({name: array for name, array in sample.items() if array.ndim <= 1})
    if requested or not shapes:
        shapes += next(shape_ladder(model, requested))
    if not vectors and shape_inputs(model):
        vectors = [generate(model, sizes, seed) for seed, sizes in enumerate(shapes)]
    profile = profile_of_shapes(shapes, requested[1] if requested else None)
    return replace(profile, values=profile_of_samples(vectors).values) if vectors else profile


def _fix_and_verify(
    rewriter: Rewriter, verifier: Verifier
) -> tuple[Outcome, Verdict, PrecisionReport | None]:
    if verifier.settings.verify_each:
        verifier.tolerates = partial(_is_tolerable, rewriter.run())
        rewriter.check_each_rule(verifier.judge("equivalence"))
    while True:
        announce("rewriting")
        outcome = rewriter.run()
        verifier.tolerates = partial(_is_tolerable, outcome)
        converted, verdict, report = convert_and_verify(outcome, verifier)
        if not _undo_culprit(rewriter, outcome, verifier, verdict, converted is not outcome):
            return converted, verdict, report


def _is_tolerable(outcome: Outcome, mismatch: Mismatch) -> bool:
    """A built-in repair is worth more than a size outside the profile at which it fails loudly,
    has nothing to compute, or breaks an assumption that it states. The result warns of it."""
    if not mismatch.variation.is_resized or _custom_rules(outcome):
        return False
    assumes = any(rewrite.assumptions for rewrite in outcome.rewrites)
    return assumes or mismatch.variation.is_empty or not mismatch.is_silent


def _custom_rules(outcome: Outcome) -> list[str]:
    builtin = {rule.name for rule in builtin_rules()}
    return list(dict.fromkeys(r.rule for r in outcome.rewrites if r.rule not in builtin))


def _undo_culprit(
    rewriter: Rewriter, outcome: Outcome, verifier: Verifier, verdict: Verdict, converted: bool
) -> bool:
    failure = verdict.verification.failure
    if verdict.failed is None or failure is None:
        return False
    judge = verifier.judge(verdict.failed)
    if converted and (verdict.failed == "precision" or judge(outcome.model) is None):
        return False  # the fault came with the conversion, after the rewrites
    # An original that fails too gives bisection no start, but the user's rules can still be tried.
    if rewriter.bisect(outcome.rewrites, judge, failure.detail, verdict.failed != "build"):
        return True
    return rewriter.undo_any_of(_custom_rules(outcome), judge, failure.detail)
