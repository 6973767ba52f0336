"""Sliding windows as tables of positions, for static and dynamic sizes alike."""

from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from onnxfix.graph import Builder, Expr, constant
from onnxfix.graph.operators.windows import Window

from .numbers import folded
from .sizes import Size, along, at_least, clamp, inside, iota, quotient


def padding(window: Window, size: Size) -> tuple[Size, Size]:
    """The padding before and after the axis, with auto_pad worked out."""
    if not window.same:
        return window.before, window.after
    last_start = quotient(size - 1, window.stride) * window.stride
    total = window.span - 1 if window.stride == 1 else at_least(last_start + window.span - size, 0)
    half = quotient(total, 2)
    return (half, total - half) if window.auto_pad == "SAME_UPPER" else (total - half, half)


def count(window: Window, size: Size) -> Size:
    """How many windows there are."""
    if window.same:
        return quotient(size + (window.stride - 1), window.stride)
    room = size + (window.before + window.floor_after - window.span + window.stride)
    return quotient(at_least(room, 0), window.stride)


@dataclass(frozen=True)
class Slider:
    """Reads the windows along one axis. Their elements go on a new axis just after it."""

    window: Window
    size: Size
    positions: Expr
    """[windows, kernel]; those in the padding lie outside the input."""

    @classmethod
    def over(cls, x: Expr, window: Window) -> "Slider":
        size = x.dim(window.axis)
        starts = iota(x.op, count(window, size)) * window.stride - padding(window, size)[0]
        offsets = np.arange(window.kernel) * window.dilation
        return cls(window, size, folded(starts.unsqueeze(1) + offsets))

    def read(self, x: Expr, filler: float) -> Expr:
        op, axis = x.op, self.window.axis
        elements = op.Gather(x, folded(clamp(self.positions, 0, self.size - 1)), axis=axis)
        real = folded(along(inside(self.positions, self.size), axis, x.rank))
        known = constant(real.value)
        return elements if known is not None and known.all() else op.Where(real, elements, filler)

    def reduce(self, op_type: str, elements: Expr) -> Expr:
        return elements.op.call(op_type, elements, axes=[self.window.axis + 1], keepdims=0)[0]

    def total(self, x: Expr) -> Expr:
        return self.reduce("ReduceSum", self.read(x, 0))

    def population(self, op: Builder, with_padding: bool, dtype: ir.DataType) -> Expr:
        """How many elements each window holds. What ceil_mode adds never counts."""
        before, after = padding(self.window, self.size) if with_padding else (0, 0)
        counted = inside(self.positions + before, self.size + before + after)
        return op.ReduceSum(counted.cast(dtype), axes=[1], keepdims=0)
