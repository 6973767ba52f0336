"""Lets every verb take a path or a model in memory."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import onnx
from google.protobuf.message import EncodeError

from onnxfix.errors import InputError
from onnxfix.runtime.scratch import scratch_space
from onnxfix.settings import PathLike

ModelSource = PathLike | onnx.ModelProto
_IN_MEMORY = "<ModelProto>"


def source_name(source: ModelSource) -> str:
    return _IN_MEMORY if isinstance(source, onnx.ModelProto) else os.fspath(source)


@contextmanager
def on_disk(source: ModelSource) -> Iterator[Path]:
    """The workers read files, so a ModelProto is written to a temporary one."""
    if isinstance(source, str | os.PathLike):
        yield Path(source)
        return
    if not isinstance(source, onnx.ModelProto):
        raise InputError(f"expected a path or an onnx.ModelProto, not {type(source).__name__}")
    with scratch_space() as scratch:
        path = scratch.new_path()
        try:
            path.write_bytes(source.SerializeToString())
        except (ValueError, EncodeError):
            raise InputError("the model is over 2 GB: save it and pass its path") from None
        try:
            yield path
        except InputError as error:
            raise InputError(str(error).replace(str(path), _IN_MEMORY)) from None
