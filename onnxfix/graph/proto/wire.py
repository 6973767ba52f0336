"""Splits a model file's large weights from its structure, at the level of protobuf's wire format.

protobuf can only parse or write a whole message, which costs a pass over every weight and
several copies of it in memory.
"""

import mmap
from collections.abc import Iterator
from typing import NamedTuple

from google.protobuf.message import DecodeError

MODEL_GRAPH = 7
GRAPH_INITIALIZER = 5
TENSOR_RAW_DATA = 9

_VARINT, _FIXED64, _DELIMITED, _FIXED32 = 0, 1, 2, 5


class Span(NamedTuple):
    offset: int
    length: int


class _Field(NamedTuple):
    number: int
    start: int
    payload: int
    end: int


def field_header(number: int, length: int) -> bytes:
    """The bytes that precede a length-delimited field's payload."""
    return _encode_varint(number << 3 | _DELIMITED) + _encode_varint(length)


def strip_weights(data: mmap.mmap, threshold: int) -> tuple[bytes, dict[int, Span]]:
    """The model without its main graph's large raw_data, and where each lies, by initializer."""
    spans: dict[int, Span] = {}
    model = bytearray()
    index = 0
    # Listed first, so that a file of another kind is refused before any of it is copied.
    for field in list(_fields(data, 0, len(data))):
        if field.number != MODEL_GRAPH:
            model += data[field.start : field.end]
            continue
        graph = bytearray()
        for member in _fields(data, field.payload, field.end):
            if member.number != GRAPH_INITIALIZER:
                graph += data[member.start : member.end]
                continue
            tensor = bytearray()
            for part in _fields(data, member.payload, member.end):
                if part.number == TENSOR_RAW_DATA and part.end - part.payload > threshold:
                    spans[index] = Span(part.payload, part.end - part.payload)
                else:
                    tensor += data[part.start : part.end]
            graph += field_header(GRAPH_INITIALIZER, len(tensor)) + tensor
            index += 1
        model += field_header(MODEL_GRAPH, len(graph)) + graph
    return bytes(model), spans


def _fields(data: mmap.mmap, position: int, end: int) -> Iterator[_Field]:
    while position < end:
        tag, payload = _decode_varint(data, position, end)
        kind = tag & 7
        if kind == _VARINT:
            stop = _decode_varint(data, payload, end)[1]
        elif kind == _DELIMITED:
            length, payload = _decode_varint(data, payload, end)
            stop = payload + length
        elif kind in (_FIXED64, _FIXED32):
            stop = payload + (8 if kind == _FIXED64 else 4)
        else:
            raise DecodeError("unknown wire type")
        if stop > end or tag < 8:
            raise DecodeError("a field runs past the end of its message")
        yield _Field(tag >> 3, position, payload, stop)
        position = stop


def _decode_varint(data: mmap.mmap, position: int, end: int) -> tuple[int, int]:
    number = 0
    for shift, at in enumerate(range(position, min(end, position + 10))):
        byte = data[at]
        number |= (byte & 0x7F) << (7 * shift)
        if byte < 0x80:
            return number, at + 1
    raise DecodeError("a number runs past the end of its message")


def _encode_varint(number: int) -> bytes:
    encoded = bytearray()
    while number >= 0x80:
        encoded.append(number & 0x7F | 0x80)
        number >>= 7
    return bytes([*encoded, number])
