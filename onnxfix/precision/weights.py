"""Reads and converts weights a block at a time, so that memory does not depend on their size."""

import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from onnxfix.graph import Array, constant, stored
from onnxfix.graph.proto.weights import FileTensor, derived

_BLOCK_ELEMENTS = 1 << 20
_KEPT_WHOLE = 1 << 14
HUGE = 2.0**15
"""Constants from here up are masks or sentinels, which stand for infinity."""


@dataclass(frozen=True)
class Summary:
    low: Array
    high: Array
    """Both broadcast to the tensor."""
    rms: float
    """Of the elements below HUGE."""


def tensor_of(value: ir.Value | None) -> ir.TensorProtocol | None:
    """A constant's contents, left on disk if that is where they are."""
    if value is None:
        return None
    if (tensor := stored(value)) is not None:
        return tensor
    array = constant(value)
    return None if array is None else ir.Tensor(array)


def row_blocks(tensor: ir.TensorProtocol) -> Iterator[Array]:
    """Consecutive slices along the first axis, as float32."""
    shape = tensor.shape.numpy()
    row = math.prod(shape[1:])
    if not isinstance(tensor, FileTensor) or not shape:
        yield tensor.numpy().astype(np.float32, copy=False)
        return
    for chunk in tensor.chunks(max(_BLOCK_ELEMENTS // row, 1) * row * tensor.dtype.bitwidth // 8):
        block = np.frombuffer(chunk, tensor.dtype.numpy()).reshape(-1, *shape[1:])
        yield block.astype(np.float32, copy=False)


def summarize(tensor: ir.TensorProtocol) -> Summary:
    if tensor.size == 0:
        return Summary(np.zeros(()), np.zeros(()), 0.0)
    lows, highs, squares = [], [], 0.0
    for block in row_blocks(tensor):
        whole = tensor.size <= _KEPT_WHOLE
        lows.append(block if whole else block.min())
        highs.append(block if whole else block.max())
        ordinary = np.all(lows[-1] > -HUGE) and np.all(highs[-1] < HUGE)
        flat = (block if ordinary else block[np.abs(block) < HUGE]).ravel()
        flat = flat.astype(float) if whole else flat
        squares += float(flat @ flat)
    low, high = functools.reduce(np.minimum, lows), functools.reduce(np.maximum, highs)
    return Summary(np.asarray(low, float), np.asarray(high, float), (squares / tensor.size) ** 0.5)


def converted(tensor: ir.TensorProtocol, dtype: ir.DataType, shift: int) -> ir.TensorProtocol:
    """`tensor / 2 ** shift` as `dtype`, computed when it is written."""
    if isinstance(tensor, FileTensor) and tensor.size > _KEPT_WHOLE:
        return _ConvertedFile(tensor, dtype, shift)
    return derived(tensor, dtype, lambda array: np.ldexp(array.astype(np.float32), -shift))


class _ConvertedFile(FileTensor):
    def __init__(self, source: FileTensor, dtype: ir.DataType, shift: int) -> None:
        layout = ir.LazyTensor(lambda: source, dtype, source.shape, name=source.name)
        super().__init__(layout, source.file, 0, location="")
        self._source, self._factor = source, np.float32(2.0**-shift)

    def chunks(self, size: int = 4 * _BLOCK_ELEMENTS) -> Iterator[bytes]:
        for chunk in self._source.chunks(size // self.dtype.bitwidth * self._source.dtype.bitwidth):
            array = np.frombuffer(chunk, self._source.dtype.numpy()).astype(np.float32, copy=False)
            yield (array * self._factor).astype(self.dtype.numpy()).tobytes()
