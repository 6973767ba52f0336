"""A tensor under construction, with numpy's operators."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import onnx_ir as ir

from onnxfix.errors import Declined
from onnxfix.graph.analysis.constants import Array, constant
from onnxfix.graph.editing.reshaping import Zero, reshape, reshape_like
from onnxfix.graph.values import dims

if TYPE_CHECKING:
    from onnxfix.graph.editing.builder import Builder

_INT64 = np.iinfo(np.int64)


def _binary(op_type: str, reflected: bool = False) -> Callable[[Expr, Any], Expr]:
    def method(self: Expr, other: Any) -> Expr:
        return self.op.call(op_type, *((other, self) if reflected else (self, other)))[0]

    return method


class Expr:
    """A value and the builder that extends it. Asking for what is not known declines the rewrite.

    `/` is ONNX's Div, which truncates integers. Compare with `op.Equal`; `==` is identity.
    """

    __array_ufunc__ = None  # so that `array * expr` reaches __rmul__

    def __init__(self, op: Builder, value: ir.Value) -> None:
        self.op = op
        self.value = value

    @property
    def dtype(self) -> ir.DataType:
        if self.value.dtype is None:
            raise Declined(f"the type of {self.value.name!r} is unknown")
        return self.value.dtype

    @property
    def shape(self) -> tuple[int | None, ...]:
        """None stands for a dynamic dimension."""
        if (shape := dims(self.value)) is None:
            raise Declined(f"the rank of {self.value.name!r} is unknown")
        return shape

    @property
    def rank(self) -> int:
        return len(self.shape)

    def static_dim(self, axis: int) -> int:
        if (size := self.shape[axis]) is None:
            raise Declined(f"axis {axis} of {self.value.name!r} is dynamic")
        return size

    def dim(self, axis: int) -> int | Expr:
        """An axis's size: an int when it is static, else an int64 tensor of shape [1]."""
        shape = dims(self.value)
        if shape is not None and (size := shape[axis]) is not None:
            return size or Zero()
        return self.op.Gather(self.op.Shape(self), [axis])

    def sizes(self) -> list[int | Expr]:
        return [self.dim(axis) for axis in range(self.rank)]

    def numpy(self) -> Array:
        if (array := constant(self.value)) is None:
            raise Declined(f"{self.value.name!r} is only known at run time")
        return array

    def cast(self, dtype: ir.DataType) -> Expr:
        return self if self.value.dtype == dtype else self.op.Cast(self, to=dtype)

    def reshape(self, *sizes: int | Expr, rest: int | Expr | None = None) -> Expr:
        """The number 0 copies the input's size. A 0 from `dim`, or at run time, means 0.

        -1 takes up the rest. Pass that as `rest` too if a computed size beside it may be 0.
        """
        return reshape(self, sizes, rest)

    def reshape_like(self, other: Expr) -> Expr:
        return reshape_like(self, other)

    def transpose(self, perm: Sequence[int]) -> Expr:
        return self if list(perm) == sorted(perm) else self.op.Transpose(self, perm=list(perm))

    def unsqueeze(self, *axes: int) -> Expr:
        return self.op.Unsqueeze(self, axes=list(axes)) if axes else self

    def squeeze(self, *axes: int) -> Expr:
        return self.op.Squeeze(self, axes=list(axes)) if axes else self

    def slice(
        self, axis: int, start: int | Expr | None, end: int | Expr | None, step: int = 1
    ) -> Expr:
        first, last = (0, _INT64.max) if step > 0 else (-1, _INT64.min)
        starts = self.op.vector(first if start is None else start)
        ends = self.op.vector(last if end is None else end)
        return self.op.Slice(self, starts, ends, [axis], [step])

    def __neg__(self) -> Expr:
        return self.op.Neg(self)

    def __abs__(self) -> Expr:
        return self.op.Abs(self)

    def __invert__(self) -> Expr:
        return self.op.Not(self)

    def __bool__(self) -> bool:
        raise TypeError("a tensor has no truth value while the graph is being built")

    __add__, __radd__ = _binary("Add"), _binary("Add", reflected=True)
    __sub__, __rsub__ = _binary("Sub"), _binary("Sub", reflected=True)
    __mul__, __rmul__ = _binary("Mul"), _binary("Mul", reflected=True)
    __truediv__, __rtruediv__ = _binary("Div"), _binary("Div", reflected=True)
    __matmul__, __rmatmul__ = _binary("MatMul"), _binary("MatMul", reflected=True)
    __pow__ = _binary("Pow")
    __lt__, __le__ = _binary("Less"), _binary("LessOrEqual")
    __gt__, __ge__ = _binary("Greater"), _binary("GreaterOrEqual")
    __and__, __or__, __xor__ = _binary("And"), _binary("Or"), _binary("Xor")
