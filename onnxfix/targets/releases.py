"""The TensorRT releases that onnxfix knows. A new one is a row here."""

from dataclasses import dataclass
from typing import Literal

from onnxfix.targets.ranges import ReleaseRange, parse_releases


@dataclass(frozen=True)
class Release:
    """Consecutive releases that rest on the same evidence, and have the same opsets and typing."""

    names: str
    target: str
    """The value of --target that stands for them, perhaps together with other rows."""
    highest_opset: int | None
    """None when the parser enforces none."""
    typing: Literal["weak", "either", "strong"]
    evidence: str
    run: str = "No"

    @property
    def range(self) -> ReleaseRange:
        return parse_releases(self.names)[0]


_BUILDER = "The real parser and builder"
_SOURCE = "The parser's source and operator table, and what 8.5 showed where the source is the same"
_CHANGELOG = "The operator table of 10.15, and NVIDIA's changelog"
_RUN = "engines ran on an H100"

RELEASES = (
    Release(
        "8.5", "8.5", 17, "weak", f"{_BUILDER} of 8.5.3.1; the parser's source", f"Yes: {_RUN}"
    ),
    Release("8.6", "8.6", 17, "weak", _SOURCE),
    Release("10.0-10.1", "10", 20, "either", _SOURCE),
    Release("10.2-10.13", "10", 20, "either", _CHANGELOG),
    Release("10.14", "10", 23, "either", _CHANGELOG),
    Release("10.15-10.16", "10", 24, "either", _CHANGELOG),
    Release("11.0-11.2", "11", 24, "strong", _CHANGELOG),
    Release("rtx-1.4-1.6", "rtx", None, "strong", f"{_BUILDER} of 1.4", f"1.4 only: {_RUN}"),
    Release("rtx-1.7", "rtx", None, "strong", _BUILDER, "Built, not run: it refuses Hopper cards"),
)

OLD_RTX = "rtx-1.0-1.6"
"""What 1.4 showed is taken to hold for all of these, where no other was tried before 1.7."""
LIKELY_CLASSIC = "10.0"
"""What somebody who named no target, and has only the bundled TensorRT-RTX, may build with."""

NEWEST_RTX = "rtx-{}.{}".format(*max(row.range.newest for row in RELEASES if row.range.rtx))
TARGETS = tuple(dict.fromkeys(release.target for release in RELEASES))
TARGETS_IN_WORDS = f"{', '.join(TARGETS[:-1])} or {TARGETS[-1]}"
ONE_RELEASE_IN_WORDS = "one release such as 10.8 or rtx-1.4"


def product_line(rtx: bool) -> list[Release]:
    """The rows of classic TensorRT or of TensorRT-RTX, oldest first."""
    return [release for release in RELEASES if release.range.rtx == rtx]


def release_like(releases: ReleaseRange) -> Release:
    """The row for the oldest of `releases`. One that has no row is like the row before it."""
    line = product_line(releases.rtx)
    return next((row for row in reversed(line) if row.range.oldest <= releases.oldest), line[0])
