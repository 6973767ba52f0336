"""The range that a tensor's values provably stay in."""

import math

import onnx_ir as ir

from onnxfix.graph.analysis.constants import constant
from onnxfix.graph.schemas import attribute, named_input
from onnxfix.graph.traits import SELECTIONS
from onnxfix.graph.values import dims

Bounds = tuple[float, float]

EXACT_IN_FLOAT = 2**24

_EXACT_BOUNDS = (-EXACT_IN_FLOAT, EXACT_IN_FLOAT)
_PROVED = "bounds"
_MAX_DEPTH = 6


def type_bounds(dtype: ir.DataType | None) -> Bounds:
    if dtype == ir.DataType.BOOL:
        return 0, 1
    if dtype is None or not dtype.is_integer():
        return -math.inf, math.inf
    span = 1 << dtype.bitwidth
    return (-span // 2, span // 2 - 1) if dtype.is_signed() else (0, span - 1)


def within(inner: Bounds, outer: Bounds) -> bool:
    return outer[0] <= inner[0] and inner[1] <= outer[1]


def magnitude(value: ir.Value) -> float:
    return max(map(abs, bounds(value)))


def remember_bounds(value: ir.Value, proved: Bounds) -> None:
    low, high = bounds(value)
    value.meta[_PROVED] = max(low, proved[0]), min(high, proved[1])


def bounds(value: ir.Value, depth: int = _MAX_DEPTH) -> Bounds:
    """The lowest and highest value. Falls back on the type's own range."""
    if _PROVED in value.meta:
        return value.meta[_PROVED]
    widest, node = type_bounds(value.dtype), value.producer()
    if (array := constant(value)) is not None and array.size and array.dtype.kind in "fiu":
        found = array.min().item(), array.max().item()
    elif node is not None and (length := _length_searched(node, value)):
        found = 0, length - 1
    elif node is not None and not node.domain and depth:
        found = _bounds_after(node, depth - 1) or widest
    else:
        return widest
    return found if within(found, widest) else widest


def is_whole(value: ir.Value | None) -> bool:
    """Whether a tensor of floats is known to hold only integers."""
    for _ in range(_MAX_DEPTH):
        if value is None or (value.dtype is not None and value.dtype.is_integer()):
            return value is not None
        node = value.producer()
        if node is None or node.domain or not (node.op_type == "Cast" or _keeps_values(node)):
            return False
        value = node.inputs[0]
    return False


def _length_searched(node: ir.Node, value: ir.Value) -> int | None:
    """The static length of the axis on which `value` holds positions."""
    finds = node.op_type in ("ArgMax", "ArgMin", "TopK") and value is node.outputs[-1]
    shape = dims(node.inputs[0]) if finds and not node.domain else None
    return shape[attribute(node, "axis")] if shape else None


def _keeps_values(node: ir.Node) -> bool:
    if node.op_type != "Resize":
        return node.op_type in SELECTIONS
    crops = attribute(node, "coordinate_transformation_mode") == "tf_crop_and_resize"
    return attribute(node, "mode") == "nearest" and not crops


def _bounds_after(node: ir.Node, depth: int) -> Bounds | None:
    def of(name: str | int, default: Bounds = (-math.inf, math.inf)) -> Bounds:
        value = named_input(node, name)
        return default if value is None else bounds(value, depth)

    dtype = node.outputs[0].dtype
    is_integer = dtype is not None and dtype.is_integer()
    match node.op_type:
        case _ if _keeps_values(node):
            return of(0)
        case "ConstantOfShape" if is_integer:
            return (attribute(node, "value").numpy().item(),) * 2
        case "Cast" if is_integer:
            return _rounded_outwards(of(0))
        case "Cast" if dtype == ir.DataType.FLOAT and within(found := of(0), _EXACT_BOUNDS):
            return _rounded_outwards(found)
        case "Round" | "Floor" | "Ceil":
            return _rounded_outwards(of(0))
        case "Clip" if not node.attributes:
            x, low, high = of(0), of("min", (-math.inf,) * 2), of("max", (math.inf,) * 2)
            return min(max(x[0], low[0]), high[0]), min(max(x[1], low[1]), high[1])
        case "Mod" if is_integer and not attribute(node, "fmod") and (divisor := of(1))[0] > 0:
            return 0, divisor[1] - 1
        case "Div" if is_integer and (dividend := of(0))[0] >= 0 and (divisor := of(1))[0] > 0:
            return 0, dividend[1] // divisor[0]
        case "Add" | "Sub" | "Mul" if is_integer:
            return _combined(node.op_type, of(0), of(1))
    return None


def _rounded_outwards(found: Bounds) -> Bounds | None:
    return (math.floor(found[0]), math.ceil(found[1])) if all(map(math.isfinite, found)) else None


def _combined(op_type: str, a: Bounds, b: Bounds) -> Bounds:
    if op_type == "Mul":
        corners = [x * y for x in a for y in b]
        return min(corners), max(corners)
    return (a[0] + b[0], a[1] + b[1]) if op_type == "Add" else (a[0] - b[1], a[1] - b[0])
