"""The scoreboard, in Markdown."""

from collections.abc import Mapping
from typing import Any

from .catalog import ENTRIES
from .measuring import VARIANTS

Report = Mapping[str, Any]

_HEADINGS = ("Original", "onnxsim", "onnxfix", "onnxfix FP16")
_FAILURES = {"reference": "differs on the CPU", "build": "no engine", "run": "wrong engine"}


def table(reports: Mapping[str, Mapping[str, Report]]) -> str:
    """`reports` holds each model's, by variant. With no GPU, a build is all that can be shown."""
    has_run = any(
        r.get("verification", {}).get("gpu") for o in reports.values() for r in o.values()
    )
    goal = "run" if has_run else "build"
    rows = [["Model", "From", "Exporter", *_HEADINGS], ["---"] * (3 + len(VARIANTS))]
    for name, own in reports.items():
        entry, cells = ENTRIES[name], (_cell(own.get(variant), goal) for variant in VARIANTS)
        rows.append([entry.architecture, entry.source, entry.exporter, *cells])
    rows.append([f"**Level `{goal}`**", "", "", *(_total(reports, v, goal) for v in VARIANTS)])
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def _total(reports: Mapping[str, Mapping[str, Report]], variant: str, goal: str) -> str:
    levels = [_level(own[variant]) for own in reports.values() if variant in own]
    return f"**{levels.count(goal)} of {len(levels)}**"


def _level(report: Report) -> str:
    return "none" if report.get("error") else report["verification"]["level"]


def _cell(report: Report | None, goal: str) -> str:
    if report is None:
        return "not run"
    if error := report.get("error"):
        return "timed out" if error.startswith("no answer") else "error"
    steps = report["verification"]["steps"]
    if failed := next((step for step in steps if step["status"] == "failed"), None):
        return _FAILURES[failed["level"]]
    if _level(report) != goal:
        return f"level {_level(report)}"
    is_healed = any(change["rule"] == "engine-fault" for change in report["changes"])
    result = f"{steps[-1]['error'] or 0:.1g}" if goal == "run" else "builds"
    return result + ", healed" * is_healed
