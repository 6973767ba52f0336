"""Which TensorRT an interpreter has, and what it can do on this machine."""

from dataclasses import dataclass, replace

from onnxfix.runtime.tensorrt.plan import PluginLibrary
from onnxfix.targets import Target
from onnxfix.targets.target import installed_target


@dataclass(frozen=True)
class Installation:
    rtx: bool = False
    version: str | None = None
    gpu: str | None = None
    cannot_build: str | None = None
    cannot_run: str | None = None
    has_choice: bool = False
    """Both kinds of TensorRT are installed and usable."""
    libraries: tuple[PluginLibrary, ...] = ()

    def __str__(self) -> str:
        return f"TensorRT{'-RTX' if self.rtx else ''} {self.version}"

    @property
    def target(self) -> Target:
        return installed_target(self.rtx, self.version)

    @property
    def with_plugins(self) -> Target:
        """The target, with the operators that the loaded libraries registered."""
        plugins = (name for library in self.libraries for name in library.operators)
        return replace(self.target, plugins=frozenset(plugins))
