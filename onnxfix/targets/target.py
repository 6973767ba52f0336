"""The TensorRT that a model is fixed for."""

import re
from dataclasses import dataclass, replace

from onnxfix.errors import InputError
from onnxfix.targets.operators import releases_without
from onnxfix.targets.plugins import KNOWN_PLUGINS
from onnxfix.targets.ranges import ReleaseRange, parse_releases
from onnxfix.targets.releases import (
    LIKELY_CLASSIC,
    ONE_RELEASE_IN_WORDS,
    TARGETS,
    TARGETS_IN_WORDS,
    Release,
    product_line,
    release_like,
)

_NAME = re.compile(r"(rtx(?:-\d\.\d{1,2})?|\d{1,2}(?:\.\d{1,2})?)(?:\.\d+)*", re.ASCII)


@dataclass(frozen=True)
class Target:
    """One release, or a family such as `10`: a model fixed for a family suits all its members."""

    name: str
    releases: ReleaseRange
    plugins: frozenset[str] = frozenset()
    """Operators that the user says their own plugins provide."""
    assumed: bool = False
    """Nobody named it, and no TensorRT of the user's own was found."""

    def __str__(self) -> str:
        if self.releases.rtx:
            return f"TensorRT-RTX {self.name[4:]}".strip()
        return f"TensorRT {self.name}"

    def includes(self, releases: str) -> bool:
        """Whether any release of this target is among `releases`, such as `8.5-10.1, rtx`."""
        return any(self.releases.overlaps(other) for other in parse_releases(releases))

    def is_among(self, releases: str) -> bool:
        """Whether every release of this target is in one of the ranges of `releases`."""
        own = self.releases
        return any(
            other.rtx == own.rtx and other.oldest <= own.oldest and own.newest <= other.newest
            for other in parse_releases(releases)
        )

    def has_operator(self, operator: str) -> bool:
        """`operator` is `Relu`, or `com.microsoft.Gelu` outside the standard domain."""
        lacking = releases_without(operator)
        return lacking is None or not self.includes(lacking)

    def should_use(self, operator: str) -> bool:
        """Whether a rule that has the choice may bring `operator` into a model."""
        return all(target.has_operator(operator) for target in self.candidates)

    def has_plugin(self, op_type: str) -> bool:
        """TensorRT looks a plugin up by operator name alone, whatever the domain."""
        shipped = op_type in KNOWN_PLUGINS and self.includes(KNOWN_PLUGINS[op_type])
        return shipped or op_type in self.plugins

    @property
    def candidates(self) -> tuple["Target", ...]:
        """This target and, if it is only assumed, the classic one that its user may have."""
        if not self.assumed:
            return (self,)
        return self, parse_target(LIKELY_CLASSIC, self.plugins)

    @property
    def release(self) -> Release:
        return release_like(self.releases)

    @property
    def is_weakly_typed(self) -> bool:
        """Whether `trtexec --fp16` may run any layer in FP16, whatever the graph's types say."""
        return self.release.typing != "strong"

    @property
    def has_strong_typing(self) -> bool:
        return self.release.typing != "weak"

    @property
    def highest_opset(self) -> int | None:
        """None when the release does not enforce one."""
        return self.release.highest_opset


def parse_target(text: str, plugins: frozenset[str] = frozenset()) -> Target:
    name = found[1] if (found := _NAME.fullmatch(text.lower())) else ""
    if not {name, re.split(r"[-.]", name)[0]} & set(TARGETS):
        newer = f" ({note})" if name and (note := newer_than_known(name)) else ""
        raise InputError(
            f"there is no target {text!r}{newer}: choose {TARGETS_IN_WORDS}, "
            f"or {ONE_RELEASE_IN_WORDS}"
        )
    (releases,) = parse_releases(name)
    if name == "rtx":
        releases = replace(releases, oldest=product_line(True)[0].range.oldest)
    return Target(name, releases, plugins)


def release_name(rtx: bool, version: str) -> str:
    """`10.8` for version 10.8.0.43."""
    return "rtx-" * rtx + ".".join(re.findall(r"\d+", version)[:2])


def installed_target(rtx: bool, version: str | None) -> Target:
    """The target nearest to an installed release. With no version, the newest."""
    name = release_name(rtx, version) if version else product_line(rtx)[-1].target
    try:
        return parse_target(name)
    except InputError:
        return parse_target(release_like(parse_releases(name)[0]).target)


def newer_than_known(name: str) -> str | None:
    """A note for a release that is past the end of the table."""
    (releases,) = parse_releases(name)
    newest = product_line(releases.rtx)[-1].range.newest
    if releases.oldest <= newest:
        return None
    return f"it is newer than {newest[0]}.{newest[1]}, the last release that onnxfix knows"
