"""Says which weights files a model file refers to, without loading the model."""

import mmap
import os
from collections.abc import Iterator
from pathlib import Path, PureWindowsPath

import onnx
import onnx.parser
import onnx_ir as ir
from google.protobuf.message import DecodeError, Message

from onnxfix.errors import InputError, first_line
from onnxfix.graph.io.load import is_text
from onnxfix.graph.proto.weights import LARGE_BYTES, locate_external
from onnxfix.graph.proto.wire import strip_weights

_NOT_A_MODEL = (DecodeError, onnx.parser.ParseError, ValueError, RuntimeError, IndexError)


def weight_files(path: Path) -> set[Path]:
    """Empty for a file that is no model or cannot be read. The files named need not exist."""
    try:
        tensors = _external_tensors(path, is_text(path)) if os.path.isfile(path) else []
    except (OSError, *_NOT_A_MODEL):
        return set()
    return {path.parent.joinpath(*PureWindowsPath(name).parts) for name in _locations(tensors)}


def check_loads(path: Path, as_text: bool) -> None:
    """Raise unless the file parses, and both onnx and onnxfix find its weights from there."""
    try:
        tensors = _external_tensors(path, as_text)
    except _NOT_A_MODEL:
        raise InputError(f"ONNX cannot read its own {'text' if as_text else 'bytes'}") from None
    for proto in tensors:
        tensor = ir.serde.deserialize_tensor(proto)
        assert isinstance(tensor, ir.ExternalTensor)
        locate_external(tensor, path)
    for location in _locations(tensors):
        if reason := onnx_refusal(path.parent, location):
            raise InputError(reason)


def onnx_refusal(folder: Path, location: str) -> str | None:
    """Why `onnx.load` would not open a weights file. It refuses symbolic and hard links."""
    probe = onnx.TensorProto(name=location)
    probe.external_data.add(key="location", value=location)
    probe.external_data.add(key="length", value="0")
    try:
        onnx.external_data_helper.load_external_data_for_tensor(probe, str(folder))
    except (onnx.checker.ValidationError, OSError, TypeError, ValueError) as error:
        return f"onnx cannot open {folder / location}: {first_line(error)}"
    return None


def _external_tensors(path: Path, as_text: bool) -> list[onnx.TensorProto]:
    if as_text:
        structure = onnx.parser.parse_model(path.read_text("utf-8-sig")).SerializeToString()
    else:
        with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
            structure, _ = strip_weights(data, LARGE_BYTES)
    model = onnx.ModelProto.FromString(structure)
    if b"location" not in structure:  # saves a walk over the graph
        return []
    return [tensor for tensor in _tensors(model) if tensor.data_location == tensor.EXTERNAL]


def _tensors(message: Message) -> Iterator[onnx.TensorProto]:
    if isinstance(message, onnx.TensorProto):
        yield message
        return
    for field, value in message.ListFields():
        if field.message_type is not None:
            for member in [value] if isinstance(value, Message) else value:
                yield from _tensors(member)


def _locations(tensors: list[onnx.TensorProto]) -> set[str]:
    entries = (entry for tensor in tensors for entry in tensor.external_data)
    return {os.fsdecode(entry.value) for entry in entries if entry.key == "location"}
