"""Rewrites the files, and the parts of files, that are made from tables in the source."""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from itertools import groupby
from pathlib import Path

import onnx

from onnxfix.catalog import entries
from onnxfix.finding_kinds import FindingKind
from onnxfix.settings import OPTIONS
from onnxfix.targets import parse_target
from onnxfix.targets.limit import ANY_OPERATOR, Limit, all_limits
from onnxfix.targets.releases import RELEASES

ROOT = Path(__file__).parent.parent
_PART = re.compile(r"(<!-- generated: (\w+) -->\n).*?(<!-- end -->|\Z)", re.DOTALL)
_MOST_NAMED = 4
_KEYWORDS = '''\
"""The options as keywords, for type checkers. Written by tools/generate.py from `Settings`."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal, TypedDict

from onnxfix.settings.kinds import PathLike


class Options(TypedDict, total=False):
'''


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = [f"| {' | '.join(map(str, row))} |\n" for row in (header, *rows)]
    return "".join([lines[0], "|---" * len(header) + "|\n", *lines[1:]])


def rules() -> str:
    parts = []
    for family, members in groupby(entries(), lambda entry: entry.family):
        parts.append(f"## {family}\n")
        for entry in members:
            parts.append(f"### `{entry.name}`{' (unsafe)' * entry.unsafe}\n")
            parts.append(f"{entry.documentation}\n")
    return "\n".join(parts)


def findings() -> str:
    rows = ((f"`{kind}`", kind.summary, "yes" if kind.selectable else "no") for kind in FindingKind)
    return table(("Name", "Meaning", "In `--select` and `--ignore`"), rows)


def limits() -> str:
    header = ("Operators", "Releases", "TensorRT...", "Run on")
    return table(header, sorted(map(_limit_row, all_limits())))


def _limit_row(limit: Limit) -> tuple[str, ...]:
    named, more = sorted(limit.operators)[:_MOST_NAMED], len(limit.operators) - _MOST_NAMED
    operators = ", ".join(named).replace(ANY_OPERATOR, "any") + f" and {more} more" * (more > 0)
    reason = limit.reason + " †" * limit.silent
    return operators, limit.releases, reason, limit.run_on or "only read"


def releases() -> str:
    header = ("Releases", "`--target`", "Highest opset", "Typing", "Evidence", "Was it run?")
    rows = (
        (r.names, f"`{r.target}`", r.highest_opset or "any", r.typing, r.evidence, r.run)
        for r in RELEASES
    )
    return table(header, rows)


def operators() -> str:
    """The standard operators that some releases have and others lack."""
    columns = defaultdict(list)
    for row in RELEASES:
        (major, first), (_, last) = row.range.oldest, row.range.newest
        names = (f"{'rtx-' * row.range.rtx}{major}.{minor}" for minor in range(first, last + 1))
        columns[row.names if row.range.rtx else row.target] += names
    groups = defaultdict(list)
    for name in sorted({s.name for s in onnx.defs.get_all_schemas() if not s.domain}):
        groups[tuple(_support(name, members) for members in columns.values())].append(name)
    rows = [(", ".join(names), *cells) for cells, names in groups.items() if len(set(cells)) > 1]
    return table(("", *columns), rows)


def _support(operator: str, releases: list[str]) -> str:
    having = [name for name in releases if parse_target(name).has_operator(operator)]
    return "yes" if having == releases else f"from {having[0]}" if having else "no"


def keywords() -> str:
    lines = (f"    {name}: {option.kind.annotation}\n" for name, option in OPTIONS.items())
    return _KEYWORDS + "".join(lines).replace("'", '"')


def generated() -> dict[Path, str]:
    parts = {part.__name__: part for part in (rules, findings, limits, releases, operators)}
    files = {ROOT / "onnxfix" / "settings" / "keywords.py": keywords()}
    for page in (ROOT / "docs").glob("*.md"):
        text = page.read_text("utf-8")
        files[page] = _PART.sub(lambda found: found[1] + parts[found[2]]() + found[3], text)
    return files


if __name__ == "__main__":
    for path, content in generated().items():
        path.write_text(content, "utf-8")
