"""Chooses the target: the one named, or else the user's own TensorRT. No GPU is needed."""

import functools
import os
import re
import shutil
import subprocess
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from onnxfix.errors import InputError
from onnxfix.results import Result
from onnxfix.runtime.tensorrt.client import PROBE_SECONDS, WORKER, open_tensorrt
from onnxfix.runtime.tensorrt.plan import PluginLibrary
from onnxfix.runtime.worker import WorkerError, borrow
from onnxfix.runtime.workers.distributions import package_version
from onnxfix.settings import Settings
from onnxfix.targets import Target, parse_target
from onnxfix.targets.releases import TARGETS_IN_WORDS
from onnxfix.targets.target import installed_target, newer_than_known, release_name

# Debian packages and JetPack put it here, off the PATH.
PACKAGED_TRTEXEC = "/usr/src/tensorrt/bin/trtexec"
_LIBRARY_FOLDERS = ("/usr/lib/x86_64-linux-gnu", "/usr/lib/aarch64-linux-gnu", "/usr/lib64")
_TRTEXEC_SECONDS = 20


@dataclass(frozen=True)
class TargetChoice:
    target: Target
    source: str | None = None
    """Where the target was found, or why it is assumed. None for a named, known release."""
    libraries: tuple[PluginLibrary, ...] = ()

    def result(self, command: str, model: str) -> Result:
        return Result(
            command=command,
            model=model,
            target=self.target.name,
            target_source=self.source,
            target_assumed=self.target.assumed,
        )


def choose_target(settings: Settings) -> TargetChoice:
    named = parse_target(settings.target) if settings.target else None
    choice = _noting_age(named, named.name) if named else _detect(settings)
    plugins = frozenset(settings.plugin)
    if settings.plugin_lib:
        with open_tensorrt(settings, choice.target.releases.rtx) as installed:
            found = installed.installation
        choice = replace(choice, libraries=found.libraries)
        plugins |= found.with_plugins.plugins
    return replace(choice, target=replace(choice.target, plugins=plugins))


def find_trtexec() -> str | None:
    # Windows looks in the current folder too, where a download may have put anything.
    found = (shutil.which(name) for name in ("trtexec", PACKAGED_TRTEXEC))
    return next((path for path in found if path and os.path.isabs(path)), None)


def _detect(settings: Settings) -> TargetChoice:
    if settings.tensorrt_python is not None:
        return _in_interpreter(settings.tensorrt_python)
    for version, where in _classic_versions():
        if version:
            return _found(False, version, where)
    if program := shutil.which("tensorrt_rtx"):
        return TargetChoice(parse_target("rtx"), f"found {program}; --target names another")
    bundled = package_version("tensorrt_rtx")
    reason = "only the TensorRT-RTX that comes with onnxfix" if bundled else "no TensorRT"
    source = f"assumed, as {reason} was found; name yours with --target {TARGETS_IN_WORDS}"
    target = replace(installed_target(bool(bundled), bundled), assumed=True)
    return _noting_age(target, target.name, source)


def _found(rtx: bool, version: str, where: str) -> TargetChoice:
    source = f"found TensorRT{'-RTX' * rtx} {version} {where}; --target names another"
    return _noting_age(installed_target(rtx, version), release_name(rtx, version), source)


def _noting_age(target: Target, release: str, source: str | None = None) -> TargetChoice:
    if note := newer_than_known(release):
        source = f"{source or 'named'}; {note}"
    return TargetChoice(target, source)


def _in_interpreter(python: Path) -> TargetChoice:
    with borrow(WORKER, python) as worker:
        try:
            versions = worker.call("versions", PROBE_SECONDS)
        except WorkerError as error:
            raise InputError(f"{python}: {error}") from None
    for package, version in versions.items():
        if version:
            return _found(package == "tensorrt_rtx", version, f"in {python}")
    raise InputError(f"{python}: neither tensorrt-rtx nor tensorrt is installed")


def _classic_versions() -> Iterator[tuple[str | None, str]]:
    """Each place is looked in only when those before it had nothing."""
    yield package_version("tensorrt"), "as a Python package"
    if trtexec := find_trtexec():
        yield _trtexec_version(trtexec), f"at {trtexec}"
    variable = "PATH" if os.name == "nt" else "LD_LIBRARY_PATH"
    for folder in (*os.environ.get(variable, "").split(os.pathsep), *_LIBRARY_FOLDERS):
        for file in sorted(Path(folder).glob("*nvinfer[._]*"), reverse=True) if folder else ():
            found = re.fullmatch(r"libnvinfer\.so\.(\d+\.[\d.]+)|nvinfer_(\d+)\.dll", file.name)
            yield found and (found[1] or found[2]), f"at {file}"


@functools.cache
def _trtexec_version(path: str) -> str | None:
    """Its first line holds `[TensorRT v8503]` or `[TensorRT v100800]`, with no GPU too."""
    try:
        done = subprocess.run(
            [path, "--help"],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=_TRTEXEC_SECONDS,
        )
    except (OSError, subprocess.TimeoutExpired):
        return None
    found = re.search(rb"\[TensorRT v(?:(\d\d)(\d\d)|(\d)(\d))(\d\d)\]", done.stdout)
    return found and ".".join(str(int(part)) for part in found.groups() if part)
