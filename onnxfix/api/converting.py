"""The part of `apply` that changes precision, after the rules have run."""

from dataclasses import replace
from pathlib import Path

from onnxfix.errors import InputError
from onnxfix.graph.load import load
from onnxfix.graph.nodes import all_values
from onnxfix.graph.stamp import recorded_precision
from onnxfix.precision.conversion import Conversion
from onnxfix.precision.hazards import hazards
from onnxfix.precision.source import DTYPES, can_be_widened
from onnxfix.results import Finding
from onnxfix.results.precision import PrecisionReport
from onnxfix.rewrite.discovery import FP16_HAZARD
from onnxfix.rewrite.engine import Outcome, Rewrite
from onnxfix.settings import Settings
from onnxfix.targets import Target
from onnxfix.verification.grading import Lapse
from onnxfix.verification.verifier import Verdict, Verifier, open_verifier

MIXED_PRECISION = "mixed-precision"
EDGE_SIZE = "edge-size"
_EDGE_SIZES_NAMED = 3


def convert_unverified(
    outcome: Outcome, path: Path, settings: Settings, target: Target
) -> tuple[Outcome, PrecisionReport | None]:
    found = hazards(outcome.model, settings, target)
    conversion = _requested(outcome, found, settings, target)
    if conversion is None:
        outcome.findings += found
        return outcome, None
    if settings.inputs:
        cpu_only = replace(settings, verify="reference")
        with open_verifier(path, load(path), cpu_only, target) as verifier:
            conversion.calibrate(verifier)
    conversion.convert()
    return _merged(outcome, conversion, found)


def convert_and_verify(
    outcome: Outcome, verifier: Verifier
) -> tuple[Outcome, Verdict, PrecisionReport | None]:
    """The rewrites are proved in FP32 first, where a wrong one cannot hide in the rounding.

    `outcome` itself comes back if its precision stays as it is.
    """
    settings, target = verifier.settings, verifier.target
    found = hazards(outcome.model, settings, target)
    conversion = _requested(outcome, found, settings, target)
    if conversion is None or outcome.rewrites:
        with verifier.staged(outcome.model) as candidate:
            verdict = verifier.verify(
                candidate, exact=True, up_to="reference" if conversion else "run"
            )
        outcome.findings += map(_edge_size, verdict.tolerated[:_EDGE_SIZES_NAMED])
        if conversion is None and (verdict.failed == "precision" or verdict.troubles):
            conversion = _repair(outcome, settings, target)
        if conversion is None or verdict.failed == "equivalence":
            outcome.findings += found
            return outcome, verdict, None
    conversion.calibrate(verifier)
    verdict = conversion.convert_within_budget(verifier)
    converted, report = _merged(outcome, conversion, found)
    failure = verdict.verification.failure
    if failure is not None and failure.error is not None:
        message = f"no {report.precision.upper()} plan was found within {settings.budget:g}"
        advice = "Raise --tolerance, or pass --inputs that are like the real ones."
        converted.findings.append(Finding(rule=MIXED_PRECISION, message=message, advice=advice))
    return converted, verdict, report


def _edge_size(lapse: Lapse) -> Finding:
    return Finding(
        rule=EDGE_SIZE,
        message=f"the result differs from the original at one size: {lapse.detail}",
        advice="If that size can occur, pass it with --min-shapes, and the rewrite is undone.",
        severity="warning",
    )


def _requested(
    outcome: Outcome, found: list[Finding], settings: Settings, target: Target
) -> Conversion | None:
    if settings.precision in (None, recorded_precision(outcome.model)):
        repairable = any(hazard.fix == "safe" for hazard in found)
        return _repair(outcome, settings, target) if repairable else None
    if not can_be_widened(outcome.model):
        raise InputError(
            "a plugin, a sequence or a BitCast fixes some of the model's 16-bit types: "
            "convert the FP32 model instead"
        )
    assert settings.precision is not None
    return Conversion(outcome.model, settings.precision, target)


def _repair(outcome: Outcome, settings: Settings, target: Target) -> Conversion | None:
    """A model that came in reduced precision is planned afresh in the same."""
    types = {value.dtype for value in all_values(outcome.model.graph)}
    used = [precision for precision, dtype in DTYPES.items() if dtype in types]
    if not settings.wants(FP16_HAZARD) or len(used) != 1 or not can_be_widened(outcome.model):
        return None
    return Conversion(outcome.model, used[0], target, repair=True)


def _merged(
    outcome: Outcome, conversion: Conversion, found: list[Finding]
) -> tuple[Outcome, PrecisionReport]:
    report = conversion.report
    total = report.converted + sum(len(kept.nodes) for kept in (*report.kept, *report.promoted))
    message = f"{report.converted} of {total} float nodes run in {report.precision.upper()}"
    repaired = [hazard for hazard in found if hazard.fix == "safe"]
    changes = (*repaired, Finding(rule=MIXED_PRECISION, message=message, fix="safe"))
    rewrites = [*outcome.rewrites, Rewrite(MIXED_PRECISION, None, changes)]
    remaining = [*outcome.findings, *(hazard for hazard in found if hazard.fix != "safe")]
    return Outcome(conversion.model, rewrites, remaining), report
