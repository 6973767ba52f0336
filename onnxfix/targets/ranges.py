"""Sets of TensorRT releases, written as in `8.5-10.1, 10.4+, rtx-1.7, rtx`."""

import functools
import re
from dataclasses import dataclass

Version = tuple[int, int]
_LATEST = 999
_RANGE = re.compile(r"(rtx-?)?(?:(\d+(?:\.\d+)?)(?:-(\d+(?:\.\d+)?)|(\+))?)?")


@dataclass(frozen=True)
class ReleaseRange:
    """Consecutive releases of classic TensorRT or of TensorRT-RTX."""

    rtx: bool
    oldest: Version
    newest: Version

    def overlaps(self, other: "ReleaseRange") -> bool:
        return self.rtx == other.rtx and self.oldest <= other.newest and other.oldest <= self.newest


@functools.cache
def parse_releases(text: str) -> tuple[ReleaseRange, ...]:
    """`all` is every release, `10` every 10.x, and `10.4+` every classic one from 10.4 on."""
    parts = ("0+, rtx" if text == "all" else text).split(",")
    return tuple(_parse_range(part.strip()) for part in parts)


def _parse_range(text: str) -> ReleaseRange:
    found = _RANGE.fullmatch(text)
    if not text or found is None:
        raise ValueError(f"{text!r} is not a range of TensorRT releases")
    rtx, first, last, open_ended = found.groups()
    newest = (_LATEST, 0) if open_ended or not first else _version(last or first, _LATEST)
    return ReleaseRange(bool(rtx), _version(first or "0", 0), newest)


def _version(text: str, default_minor: int) -> Version:
    major, _, minor = text.partition(".")
    return int(major), int(minor or default_minor)
