"""Writes a model so that, whenever the process dies, the destination is a whole model."""

import os
import re
from pathlib import Path
from typing import IO

import onnx
import onnx_ir as ir

from onnxfix.errors import InputError
from onnxfix.files import Check, atomic_write, create, flush, naming_failures, statuses
from onnxfix.graph.io.load import external_files, is_text
from onnxfix.graph.io.weight_files import onnx_refusal, weight_files
from onnxfix.graph.proto import wire
from onnxfix.graph.proto.serialize import inline, reference, serialize, to_proto
from onnxfix.graph.proto.weights import FileTensor, is_large, replace_tensors, write_tensor

# protobuf refuses a message over 2 GiB; this leaves room for the structure.
MAX_INLINE_BYTES = 1_900_000_000
_ALIGNMENT = 64


def save(
    model: ir.Model,
    path: Path,
    *,
    in_place: bool = False,
    durable: bool = True,
    check: Check | None = None,
) -> None:
    """Write `model`, with its weights in a file beside it if they were external or are too big.

    No weights file is overwritten or removed: the new one gets a free name and is complete
    before the model that refers to it appears. `in_place` keeps referring to the model's own
    files for the weights that did not change. `durable=False` skips syncing, for scratch copies.
    """
    if is_text(path):
        with atomic_write(path, durable, check) as file:
            file.write(_as_text(model, path))
    elif external_files(model) or large_bytes(model) > MAX_INLINE_BYTES:
        with naming_failures(path):
            _save_external(model, path, in_place, durable, check)
    else:
        with atomic_write(path, durable, check) as file:
            _write_inline(model, file)


def was_saved_for(path: Path, weights: Path) -> bool:
    """Whether `weights` is a file that `save` wrote for `path`, still under its own name."""
    if weights.parent != path.parent or _number(weights.name, path) is None or weights.is_symlink():
        return False
    mark = _mark(weights.name)
    with weights.open("rb") as file:
        file.seek(max(0, weights.stat().st_size - len(mark)))
        return file.read() == mark


def large_bytes(model: ir.Model) -> int:
    return sum(tensor.nbytes for tensor in _large_tensors(model))


def _large_tensors(model: ir.Model) -> list[ir.TensorProtocol]:
    tensors = []

    def note(tensor: ir.TensorProtocol) -> ir.TensorProtocol:
        tensors.append(tensor)
        return tensor

    replace_tensors(model, note)
    return list(filter(is_large, tensors))


def _as_text(model: ir.Model, path: Path) -> bytes:
    try:
        return onnx.printer.to_text(to_proto(model)).encode()
    except UnicodeError:
        raise InputError(
            f"cannot write {path}: the model holds a string that is not UTF-8; write a .onnx file"
        ) from None


def _write_inline(model: ir.Model, file: IO[bytes]) -> None:
    """Stream the main graph's weights into the file, one at a time."""
    weights = {name: value.const_value for name, value in model.graph.initializers.items()}
    streamed = {id(tensor) for tensor in weights.values()}
    elsewhere = _shared_with_others(model, streamed)
    proto = serialize(
        model,
        lambda tensor: inline(tensor) if id(tensor) in elsewhere else reference(tensor, "", 0),
    )
    pieces: list[bytes | ir.TensorProtocol] = []
    for initializer in proto.graph.initializer:
        if initializer.data_location != onnx.TensorProto.EXTERNAL:
            body = initializer.SerializeToString()
            pieces.append(wire.field_header(wire.GRAPH_INITIALIZER, len(body)) + body)
            continue
        tensor = weights[initializer.name]
        assert tensor is not None
        initializer.ClearField("data_location")
        initializer.ClearField("external_data")
        head = initializer.SerializeToString()
        head += wire.field_header(wire.TENSOR_RAW_DATA, tensor.nbytes)
        pieces += [
            wire.field_header(wire.GRAPH_INITIALIZER, len(head) + tensor.nbytes) + head,
            tensor,
        ]
    proto.graph.ClearField("initializer")
    pieces.insert(0, proto.graph.SerializeToString())
    proto.ClearField("graph")
    length = sum(len(piece) if isinstance(piece, bytes) else piece.nbytes for piece in pieces)
    file.write(proto.SerializeToString() + wire.field_header(wire.MODEL_GRAPH, length))
    for piece in pieces:
        if isinstance(piece, bytes):
            file.write(piece)
        else:
            write_tensor(piece, file)


def _shared_with_others(model: ir.Model, main_weights: set[int]) -> set[int]:
    """The tensors that stand anywhere but in exactly one initializer of the main graph."""
    unseen, others = set(main_weights), set()

    def note(tensor: ir.TensorProtocol) -> ir.TensorProtocol:
        if id(tensor) in unseen:
            unseen.remove(id(tensor))
        else:
            others.add(id(tensor))
        return tensor

    replace_tensors(model, note)
    return others


def _save_external(
    model: ir.Model, path: Path, in_place: bool, durable: bool, check: Check | None
) -> None:
    locations = set(map(_location, _large_tensors(model)))
    kept = {name for name in locations if in_place and name and not onnx_refusal(path.parent, name)}
    moved: list[tuple[int, ir.TensorProtocol]] = []

    def place(tensor: ir.TensorProtocol) -> ir.TensorProtocol:
        if isinstance(tensor, FileTensor) and _location(tensor) in kept:
            return reference(tensor, _location(tensor), tensor.offset or 0)
        end = moved[-1][0] + moved[-1][1].nbytes if moved else 0
        moved.append((end + -end % _ALIGNMENT, tensor))
        return reference(tensor, data_path.name, moved[-1][0])

    if locations == kept:
        with atomic_write(path, durable, check) as file:
            file.write(serialize(model, place).SerializeToString())
        return
    data_path, data = _create_weights_file(path)
    try:
        with atomic_write(path, durable, check) as file, data:
            # The model comes first, so that other runs can see that the weights are in use.
            file.write(serialize(model, place).SerializeToString())
            file.flush()
            for offset, tensor in moved:
                data.write(bytes(offset - data.tell()))
                write_tensor(tensor, data)
            data.write(_mark(data_path.name))
            flush(data, durable)
    except BaseException:
        data.close()
        # An interrupt can land after the model's rename, when the new weights must stay.
        if data_path not in weight_files(path):
            data_path.unlink(missing_ok=True)
        raise


def _location(tensor: ir.TensorProtocol) -> str:
    return str(tensor.location) if isinstance(tensor, FileTensor) else ""


def _create_weights_file(path: Path) -> tuple[Path, IO[bytes]]:
    """Numbers only go up, so that an older copy of the model never finds newer weights."""
    earlier = sorted(weight_files(path))
    like = statuses(earlier) or statuses([path])
    taken = [_number(file.name, path) for file in (*earlier, *path.parent.iterdir())]
    number = max((n + 1 for n in taken if n is not None), default=0)
    while True:
        data_path = path.with_name(f"{path.name}{f'.{number}' if number else ''}.data")
        try:
            return data_path, create(data_path, like)
        except FileExistsError:
            number += 1


def _number(name: str, path: Path) -> int | None:
    """0 for the name `path.data`, N for `path.N.data`, and None for any other."""
    found = re.fullmatch(re.escape(path.name) + r"(?:\.([0-9]+))?\.data", name)
    return None if found is None else int(found[1] or 0)


def _mark(name: str) -> bytes:
    """The last bytes of a weights file, which show who wrote it. No tensor refers to them."""
    return b"\nwritten by onnxfix as " + os.fsencode(name) + b"\n"
