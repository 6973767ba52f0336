"""The numbers in a quantised tensor, held in a type that TensorRT computes with.

A lowered operator still ends in a Cast to its own quantised type, for readers that are not
lowered. Those that are lowered skip the Cast, so that it is usually left dead.
"""

from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from onnxfix.graph import Array, Builder, Expr, attribute, constant, dims, producer, stored
from onnxfix.targets.limits.quantization import SELECTING

from ..numbers import FLOAT, INT8, INT32, as_weight

_OTHER_NATIVE_TYPES = (ir.DataType.INT4, ir.DataType.FLOAT8E4M3FN, ir.DataType.FLOAT4E2M1)
_HELD = "quantization.held"
# Below this, an int8 weight and its DequantizeLinear take more room than floats.
_FEWEST_PACKED = 64


@dataclass(frozen=True)
class Codes:
    """`held + offset`, where `held` is float32, or int8 that TensorRT can keep in INT8."""

    held: Expr
    offset: int = 0

    def minus(self, zero: Expr | int) -> Expr:
        """The float32 difference from a zero point, which is exact."""
        shift = as_weight(zero - self.offset) if isinstance(zero, Expr) else zero - self.offset
        known = constant(shift.value) if isinstance(shift, Expr) else np.array(shift)
        floats = _as_float(self.held)
        return floats if known is not None and not known.any() else floats - shift

    def stored_as(self, dtype: ir.DataType) -> Expr:
        """The quantised tensor itself."""
        if self.held.dtype == dtype and not self.offset:
            return self.held
        result = self.minus(0).cast(dtype)
        result.value.meta[_HELD] = (self.held.value, self.offset)
        return result


def codes_of(x: Expr) -> Codes:
    """Each tensor that `x` is picked from is converted once, and before its readers."""
    op, pending = x.op, [x.value]
    found: dict[ir.Value | None, Codes] = {}
    while pending:
        value = pending.pop()
        held, offset = value.meta.get(_HELD, (None, 0))
        if value in found:
            continue
        if held is not None and held.graph is not None:
            found[value] = Codes(op(held), offset)
        elif missing := [v for v in _picked_from(value) if v is not None and v not in found]:
            pending += [value, *reversed(missing)]
        else:
            codes = found[value] = _find_codes(op(value), found)
            if value.graph is op.node.graph:  # so that the next reader shares the work
                value.meta[_HELD] = (codes.held.value, codes.offset)
    return found[x.value]


def _picked_from(value: ir.Value) -> list[ir.Value | None]:
    node = value.producer()
    if node is None or constant(value) is not None:
        return []
    if producer(value, "Concat"):
        return list(node.inputs)
    return [node.inputs[0]] if is_selected(value) or producer(value, "Pad") else []


def numbers(x: Expr) -> Expr:
    """A small quantised tensor, such as a zero point, in float32."""
    array = constant(x.value)
    return codes_of(x).minus(0) if array is None else x.op.constant(array.astype(np.float32))


def packed(op: Builder, array: Array) -> Codes:
    """Constant codes, in one byte each where they fit."""
    floats = array.astype(np.float32)
    low, high = floats.min(initial=0), floats.max(initial=0)
    offset = 128 if high > 127 else 0
    fits = offset - 128 <= low and high <= offset + 127 and (floats == np.rint(floats)).all()
    if fits and floats.size >= _FEWEST_PACKED:
        return Codes(op.constant(floats - offset, INT8), offset)
    return Codes(op.constant(floats))


def is_selected(value: ir.Value | None) -> bool:
    """Whether every element of a quantised tensor is one of its producer's first input."""
    if node := producer(value, "Resize"):
        outside = attribute(node, "coordinate_transformation_mode") == "tf_crop_and_resize"
        return attribute(node, "mode") == "nearest" and not outside
    return producer(value, *SELECTING) is not None


def select_again(x: Expr, source: Expr) -> Expr:
    """Pick from `source` the elements that `x` was made of."""
    result = x.op.again(source, node=x.value.producer())[x.value.index() or 0]
    result.value.shape = x.value.shape or result.value.shape
    return result


def _find_codes(x: Expr, found: dict[ir.Value | None, Codes]) -> Codes:
    op, node = x.op, x.value.producer()
    if x.dtype == INT8 and stored(x.value) is not None and x.numpy().size >= _FEWEST_PACKED:
        return Codes(x)
    if (array := constant(x.value)) is not None:
        return packed(op, array) if x.dtype != INT32 else Codes(op.constant(array, FLOAT))
    if node is not None and is_selected(x.value):
        source = found[node.inputs[0]]
        return Codes(select_again(x, _as_float(source.held)), source.offset)
    if node is not None and producer(x.value, "Concat"):
        return Codes(op.again(*(found[part].minus(0) for part in node.inputs), node=node)[0])
    if node is not None and producer(x.value, "Pad"):
        source, fill = found[node.inputs[0]], [*node.inputs, None][2]
        value = None if fill is None else numbers(op(fill))
        return Codes(op.again(source.minus(0), node.inputs[1], value, node=node)[0])
    if not producer(x.value, "QuantizeLinear"):
        return Codes(x.cast(FLOAT))
    if x.dtype in _OTHER_NATIVE_TYPES and x.value is not op.node.inputs[0]:
        return Codes(op.DequantizeLinear(x, np.float32(1)))
    return Codes(x if x.dtype == INT8 else x.cast(FLOAT))


def _as_float(held: Expr) -> Expr:
    if held.dtype != INT8 or dims(held.value) == ():
        return held.cast(FLOAT)
    return held.op.DequantizeLinear(held, np.float32(1), np.int8(0))
