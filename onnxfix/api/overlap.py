"""Refuses a run that would write over one of its inputs, or write one file twice."""

import os
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from onnxfix.errors import InputError
from onnxfix.files import identity
from onnxfix.graph.io.weight_files import weight_files
from onnxfix.runtime.inputs.samples import SAMPLE_SUFFIXES
from onnxfix.settings import OPTIONS

_PARTS_OF_A_SAMPLE = (".npy", ".pb")


@dataclass(frozen=True)
class Input:
    path: Path
    role: str


@dataclass(frozen=True)
class Output:
    path: Path
    role: str
    in_place: bool = False


def inputs_of(models: Iterable[object], options: Mapping[str, Any]) -> Iterator[Input]:
    """The files that a verb reads. `options` are parsed, and `models` may be in memory."""
    for path in (Path(model) for model in models if isinstance(model, str | os.PathLike)):
        yield Input(path, "the model")
        yield from (Input(file, "the weights") for file in weight_files(path))
    for option in OPTIONS:
        given = options.get(option)
        given = list(given.values()) if isinstance(given, Mapping) else given
        for item in given if isinstance(given, list | tuple) else [given]:
            if isinstance(item, Path):
                yield Input(item, f"--{option.replace('_', '-')}")


def refuse_overlaps(outputs: Sequence[Output], inputs: Iterable[Input]) -> None:
    """Paths are compared by the file that they lead to, so no spelling or link hides one."""
    if not outputs:
        return
    _refuse_shared_outputs(outputs)
    read: dict[Hashable, list[Input]] = {}
    for given in dict.fromkeys(inputs):
        for item in (given, *_samples_in(given)):
            read.setdefault(identity(item.path), []).append(item)
    for output in outputs:
        path = output.path
        for item in read.get(identity(path), ()):
            is_model = item.role == "the model"
            if not (is_model and output.in_place):
                is_fix = is_model and output.role == "the output"
                hint = "; pass --in-place to overwrite a model" if is_fix else ""
                raise InputError(
                    f"{output.role} {path} would overwrite {item.role} {item.path}, "
                    f"which is an input{hint}"
                )


def _refuse_shared_outputs(outputs: Sequence[Output]) -> None:
    folders = {folder: output for output in outputs for folder in output.path.parents}
    taken = {
        identity(folder): output for folder, output in folders.items() if not os.path.isdir(folder)
    }
    for output in outputs:
        # In place, links to one file each become a file of their own.
        path = output.path
        place = (identity(path.parent), path.name) if output.in_place else identity(path)
        if (other := taken.setdefault(place, output)) is not output:
            raise InputError(
                f"{other.role} {other.path} and {output.role} {path} would write to the same place"
            )


def _samples_in(given: Input) -> Iterator[Input]:
    """A folder holds a sample in each file, or in each folder."""
    if given.role == "--inputs" and os.path.isdir(given.path):
        for pattern, suffixes in (("*", (*SAMPLE_SUFFIXES, ".pb")), ("*/*", _PARTS_OF_A_SAMPLE)):
            files = (file for file in given.path.glob(pattern) if _is_named_as(file, suffixes))
            yield from (Input(file, "the sample") for file in files)


def _is_named_as(path: Path, suffixes: Sequence[str]) -> bool:
    return path.suffix.lower() in suffixes and not path.name.startswith(".")
