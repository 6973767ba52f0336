"""Describes faults, including those that no rule knows."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import onnx_ir as ir

from onnxfix.finding_kinds import FindingKind
from onnxfix.graph import location_of, walk
from onnxfix.graph.walks import remembering
from onnxfix.results import Finding
from onnxfix.rewrite.rule import Context, Rule, due_violations
from onnxfix.targets import Target
from onnxfix.targets.limit import violations


class Unfixed(NamedTuple):
    node: ir.Node | None
    finding: Finding
    refusal: str | None = None
    """Why the rule declined."""


def finding(rule: Rule, message: str, node: ir.Node | None, target: Target) -> Finding:
    blocks = rule.blocks_build or (node is not None and _is_refused(node, target))
    found = Finding(rule=rule.name, message=message, severity=rule.severity, blocks_build=blocks)
    return replace(found, **location_of(node))


def assumption(fault: Finding, fact: str) -> Finding:
    """The warning that goes with a repair of `fault` that is exact only if `fact` holds."""
    message = f"the rewrite assumes that {fact}"
    return replace(fault, message=message, severity="warning", blocks_build=False)


def located(unfixed: Sequence[Unfixed]) -> list[Finding]:
    return [replace(f, **location_of(node)) for node, f, _ in unfixed if node is None or node.graph]


@remembering()
def with_unsupported(unfixed: Sequence[Unfixed], context: Context) -> list[Finding]:
    """The rules' own findings, and one for each other node that the target would refuse."""
    findings = located(unfixed)
    if context.settings.wants(FindingKind.CLASSIC_PORTABILITY):
        findings += _unportable(context)
    if not context.settings.wants(FindingKind.UNSUPPORTED):
        return findings
    explained = {node for node, found, _ in unfixed if found.severity == "error"}
    for node in walk(context.model.graph):
        broken = [] if node in explained else due_violations(node, context, finished=True)
        for limit in broken[:1]:
            message = f"{context.target} {limit.reason}"
            found = FindingKind.UNSUPPORTED.finding(message, **location_of(node))
            blocks = _is_refused(node, context.target)
            findings.append(replace(found, advice=limit.advice, blocks_build=blocks))
    return findings


def _unportable(context: Context) -> Iterator[Finding]:
    """Warnings for the nodes that suit an assumed target, and not its alternative."""
    for classic in context.target.candidates[1:]:
        for node in walk(context.model.graph):
            if (broken := violations(node, classic)) and not violations(node, context.target):
                yield FindingKind.CLASSIC_PORTABILITY.finding(
                    f"{classic} {broken[0].reason}",
                    severity="warning",
                    advice="If you have classic TensorRT, name it with --target.",
                    **location_of(node),
                )


def _is_refused(node: ir.Node, target: Target) -> bool:
    return any(not limit.silent for limit in violations(node, target))
