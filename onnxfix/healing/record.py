"""The cures that `apply` knows before it searches: those of --cure, and those it found before."""

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from onnxfix.errors import InputError
from onnxfix.graph.io.load import load
from onnxfix.graph.io.stamp import recorded_cures
from onnxfix.healing.cures import Cure
from onnxfix.settings import Settings


@dataclass(frozen=True)
class KnownCures:
    cures: tuple[Cure, ...] = ()
    is_recorded: bool = False
    """They come from the file that is to be replaced, and are dropped if they no longer work."""


def known_cures(settings: Settings, destination: Path | None, target: str) -> KnownCures:
    """A recorded cure is used only where it will be verified, and for the same kind of engine."""
    if settings.cure:
        return KnownCures(tuple(dict.fromkeys(map(Cure.parse, settings.cure))))
    if destination is None or not destination.is_file() or settings.verify == "none":
        return KnownCures()
    with suppress(InputError):
        listed = recorded_cures(load(destination), target, settings.precision)
        return KnownCures(tuple(map(Cure.parse, listed)), is_recorded=True)
    return KnownCures()
