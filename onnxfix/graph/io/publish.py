"""Puts a model in the place that the user named, and loses nothing that was there."""

import os
import shutil
from collections.abc import Hashable, Mapping
from contextlib import suppress
from pathlib import Path

import onnx_ir as ir

from onnxfix.errors import InputError
from onnxfix.files import atomic_write, identity, link_notes, version
from onnxfix.graph.io.load import is_text
from onnxfix.graph.io.save import save, was_saved_for
from onnxfix.graph.io.weight_files import check_loads, weight_files

Sources = Mapping[Path, Hashable]
"""The files that a model is read from, each with its version before it was read."""


def sources_of(*models: Path) -> Sources:
    return {file: version(file) for path in models for file in (path, *weight_files(path))}


def publish(
    model: ir.Model | Path, path: Path, sources: Sources, in_place: bool = False
) -> list[str]:
    """Write a model, or copy a model's file, to `path`. Returns notes for the user.

    The new file is checked in its folder before it takes its name, so a failure changes nothing.
    """
    notes = link_notes(path)
    superseded: set[Path] = set()

    def check(staged: Path) -> None:
        try:
            check_loads(staged, is_text(path))
        except InputError as error:
            raise InputError(f"{path} was not written, as it would not load: {error}") from None
        for file, earlier in sources.items():
            if version(file) != earlier:
                raise InputError(f"{path} was not written, as {file} changed during the run")
        superseded.update(weight_files(path))  # only now, as another run may be writing it too

    if isinstance(model, Path):
        with model.open("rb") as source, atomic_write(path, check=check) as file:
            shutil.copyfileobj(source, file)
    else:
        save(model, path, in_place=in_place, check=check)
    if superseded and (kept := _remove_unused(superseded - weight_files(path), path, sources)):
        more = f" and {len(kept) - 1} more" if len(kept) > 1 else ""
        notes.append(f"{path} no longer uses {kept[0]}{more}, kept in case another model does")
    return notes


def _remove_unused(files: set[Path], path: Path, sources: Sources) -> list[Path]:
    """Remove those that onnxfix wrote for `path` and that nothing needs. Returns the others."""
    inputs = set(map(identity, sources))
    for file in files:
        with suppress(OSError):
            if was_saved_for(path, file) and identity(file) not in inputs and not _is_used(file):
                file.unlink()
    return sorted(filter(os.path.exists, files))


def _is_used(weights: Path) -> bool:
    """Whether a file in the same folder, by any name, refers to them or cannot be examined."""
    # Hidden files come first, so that a model that another run is about to rename is not missed.
    neighbours = sorted(weights.parent.iterdir(), key=lambda file: not file.name.startswith("."))
    return any(
        identity(weights) in map(identity, weight_files(file))
        or (not os.access(file, os.R_OK) and file.is_file())
        for file in neighbours
    )
