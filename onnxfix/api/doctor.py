"""`doctor`: what is installed, and what each part allows."""

import importlib.metadata
import platform
import re
import sys
from dataclasses import dataclass

from onnxfix.api import shell
from onnxfix.runtime.cpu import WORKER
from onnxfix.runtime.tensorrt.client import open_tensorrt
from onnxfix.runtime.tensorrt.detection import choose_target
from onnxfix.runtime.worker import WorkerError, borrow
from onnxfix.settings import Settings
from onnxfix.version import __version__

# The builds that install the same `onnxruntime` folder. Add-ons such as -extensions do not.
_ONNXRUNTIME = re.compile(
    r"onnxruntime(-(gpu|directml|openvino|rocm|migraphx|qnn|cann|coreml|silicon|webgpu|vitisai"
    r"|armnn|training(-cpu)?))?|ort-nightly(-\w+)?"
)


@dataclass(frozen=True)
class Component:
    name: str
    found: str | None
    allows: str
    """What it makes possible, or why it does not."""
    usable: bool = True


def examine(settings: Settings) -> list[Component]:
    choice = choose_target(settings)
    with open_tensorrt(settings, choice.target.releases.rtx) as tensorrt:
        found = tensorrt.installation
    return [
        Component("onnxfix", f"{__version__} on Python {platform.python_version()}", ""),
        Component("onnx", _version("onnx"), "check, and apply --verify none"),
        _onnxruntime(settings),
        Component(
            "TensorRT",
            found.version and str(found),
            found.cannot_build or "--verify build",
            not found.cannot_build,
        ),
        Component("GPU", found.gpu, found.cannot_run or "--verify run", not found.cannot_run),
        Component("target", choice.target.name, choice.source or "", not choice.target.assumed),
        _optional("onnxsim", "--simplify"),
        _optional("onnx-graphsurgeon", "--rule with a GraphSurgeon function"),
    ]


def _onnxruntime(settings: Settings) -> Component:
    with borrow(WORKER) as worker:
        try:
            version = worker.call("probe", settings.timeout)["version"]
            allows = "--verify reference"
        except WorkerError as error:
            version, allows = None, f"importing it {error}"
    clash = _clash()
    usable = version is not None and clash is None
    return Component("onnxruntime", version, f"{allows}; {clash}" if clash else allows, usable)


def _clash() -> str | None:
    names = {(found.name or "").lower() for found in importlib.metadata.distributions()}
    builds = sorted(name for name in names if _ONNXRUNTIME.fullmatch(name.replace("_", "-")))
    if len(builds) < 2:
        return None
    # Removing one deletes files that the other needs, so all go before one comes back.
    remove = shell.join([sys.executable, "-m", "pip", "uninstall", "-y", *builds])
    return (
        f"{' and '.join(builds)} overwrite each other's files. Run `{remove}`, install the one "
        "that you use, and give onnxfix an environment of its own with pipx or uv"
    )


def _optional(package: str, allows: str) -> Component:
    version = _version(package)
    return Component(package, version, allows if version else f"{allows} needs it", bool(version))


def _version(package: str) -> str | None:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return None
