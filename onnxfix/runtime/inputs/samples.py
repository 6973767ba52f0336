"""Reads the user's sample inputs, and fits them to a model. Nothing is ever unpickled."""

import base64
import io
import json
import zipfile
import zlib
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
from google.protobuf.message import DecodeError

from onnxfix.errors import InputError, did_you_mean, first_line
from onnxfix.graph import Array, runtime_inputs
from onnxfix.graph.io.stamp import recorded_reshaping
from onnxfix.runtime.inputs.loader import loaded_samples
from onnxfix.settings import Settings
from onnxfix.settings.kinds import Shapes
from onnxfix.sizing.arrays import check_shape, converted

Feeds = dict[str, Array]

SAMPLE_SUFFIXES = (".npz", ".npy", ".json")
_UNREADABLE = (
    OSError,
    ValueError,
    EOFError,
    KeyError,
    TypeError,
    RecursionError,
    MemoryError,
    DecodeError,
    zipfile.BadZipFile,
    zlib.error,
)
Tensors = Mapping[str, Array]


def user_samples(settings: Settings, model: ir.Model) -> Iterator[Feeds]:
    """Those of --inputs and then --data-loader-script. An input may go by its earlier name."""
    inputs, record = runtime_inputs(model), recorded_reshaping(model)
    earlier = {record.new_name(rename.old): rename.old for rename in reversed(record.renamed)}
    yield from read_samples(settings.inputs, inputs, earlier)
    if (script := settings.data_loader_script) is not None:
        count = 0
        for count, sample in enumerate(loaded_samples(script), 1):
            yield _fit(sample, inputs, f"sample {count} of {script}", earlier)
        if not count:
            raise InputError(f"{script}: load_data() gave no samples")


def shapes_of(sample: Tensors) -> Shapes:
    return {name: array.shape for name, array in sample.items()}


def read_samples(
    sources: Sequence[Path | Mapping[str, Any]],
    inputs: Sequence[ir.Value],
    earlier: Mapping[str, str] | None = None,
) -> Iterator[Feeds]:
    """Every sample in turn, so that only one is in memory."""
    earlier = earlier or {}
    for source in sources:
        if isinstance(source, Mapping):
            yield _fit(source, inputs, "inputs", earlier)
            continue
        names = [value.name or "" for value in inputs]
        if any(_has_array(source, old) for old in earlier.values()):
            names = [earlier.get(name, name) for name in names]
        found = False
        for path in _sample_paths(source, names):
            try:
                samples = _read(path, names)
            except _UNREADABLE as error:
                pickled = "pickle" in str(error)
                cause = "it is not plain numpy data" if pickled else first_line(error)
                raise InputError(f"cannot read samples from {path}: {cause}") from None
            for sample in samples:
                found = True
                yield _fit(sample, inputs, str(path), earlier)
        if not found:
            raise InputError(f"{source} holds no samples (.npz, .npy, .json or test_data_set_*)")


def _sample_paths(source: Path, names: list[str]) -> list[Path]:
    if not source.exists():
        raise InputError(f"{source}: no such file or folder of samples")
    if source.is_file() or _holds_one_sample(source, names):
        return [source]
    entries = sorted(path for path in source.iterdir() if not path.name.startswith("."))
    return [
        path
        for path in entries
        if (
            _holds_one_sample(path, names)
            if path.is_dir()
            else path.suffix.lower() in SAMPLE_SUFFIXES
        )
    ]


def _has_array(folder: Path, name: str) -> bool:
    places = [folder, *folder.iterdir()] if folder.is_dir() else []
    return any((place / f"{name}.npy").is_file() for place in places)


def _holds_one_sample(folder: Path, names: list[str]) -> bool:
    """An ONNX test_data_set folder, or one NAME.npy for each of several inputs."""
    one_each = len(names) > 1 and all((folder / f"{name}.npy").is_file() for name in names)
    return one_each or (folder / "input_0.pb").is_file()


def _read(path: Path, names: list[str]) -> list[Mapping[str, Any]]:
    if (path / "input_0.pb").is_file():
        count = max(len(names), sum(1 for _ in path.glob("input_*.pb")))  # some may be bound
        files = (path / f"input_{position}.pb" for position in range(count))
        tensors = [onnx.TensorProto.FromString(file.read_bytes()) for file in files]
        if any(tensor.external_data for tensor in tensors):
            raise ValueError("its tensors are stored externally")
        keys = [t.name for t in tensors] if {t.name for t in tensors} >= set(names) else names
        return [dict(zip(keys, map(onnx.numpy_helper.to_array, tensors), strict=False))]
    if path.is_dir():
        return [{name: np.load(path / f"{name}.npy", allow_pickle=False) for name in names}]
    if path.suffix.lower() == ".json":
        return _read_polygraphy(path)
    with path.open("rb") as file:
        loaded = np.load(file, allow_pickle=False)
        arrays = {"arr_0": loaded} if isinstance(loaded, np.ndarray) else dict(loaded)
    # np.save and np.savez(path, x) give no names, which only one input can do without.
    if list(arrays) == ["arr_0"] and "arr_0" not in names:
        if len(names) != 1:
            raise ValueError(f"it holds one unnamed array, and the inputs are {_listed(names)}")
        return [{names[0]: arrays["arr_0"]}]
    return [arrays]


def _read_polygraphy(path: Path) -> list[Mapping[str, Any]]:
    """What `polygraphy run --save-inputs` writes: a list of feeds, each array a base64 .npy."""

    def decode(item: dict[str, Any]) -> Any:
        if (
            item.get("polygraphy_class") != "ndarray"
            and "polygraphy_serialized_json_ndarray" not in item
        ):
            return item
        loaded = np.load(io.BytesIO(base64.b64decode(item["array"])), allow_pickle=False)
        return loaded if isinstance(loaded, np.ndarray) else next(iter(loaded.values()))

    document = json.loads(path.read_bytes(), object_hook=decode)
    samples = document if isinstance(document, list) else [document]
    if not all(isinstance(sample, dict) for sample in samples):
        raise ValueError("expected a list of objects, each from input name to array")
    return samples


def _fit(
    sample: Mapping[str, Any], inputs: Sequence[ir.Value], origin: str, earlier: Mapping[str, str]
) -> Feeds:
    feeds = {}
    for value in inputs:
        name = value.name or ""
        key = name if name in sample else earlier.get(name, name)
        if key not in sample:
            raise InputError(
                f"{origin} has no array for the input {name!r}; it holds "
                f"{_listed(list(sample))}.{did_you_mean(name, map(str, sample))}"
            )
        try:
            array = np.asarray(sample[key])
        except ValueError:
            raise InputError(f"{origin}: {name!r} is not a rectangular array") from None
        check_shape(value, array.shape, origin)
        feeds[name] = converted(array, value, origin)
    return feeds


def _listed(names: list[str]) -> str:
    return ", ".join(map(repr, names)) or "nothing"
