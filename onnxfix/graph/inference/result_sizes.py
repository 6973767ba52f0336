"""The dimensions of a node's result, where they follow from symbolic sizes and contents.

ONNX's own inference gives up on these as soon as a shape is computed, or a dimension is a product.
"""

from collections.abc import Callable
from typing import Any

import onnx_ir as ir

from onnxfix.graph import dimensions as size
from onnxfix.graph.analysis.constants import constant
from onnxfix.graph.analysis.contents import contents
from onnxfix.graph.dimensions import Dimension, Symbolic, sizes_of
from onnxfix.graph.schemas import attribute, named_input
from onnxfix.graph.traits import ARITHMETIC, COMMON_FUNCTIONS, COMPARISONS
from onnxfix.graph.values import dims

_TO_THE_END = 2**31 - 1
# The common element-wise operators. ONNX's own inference does the others.
_BROADCASTING = ARITHMETIC | COMPARISONS | {"And", "Or", "Where"}
_SAME_SHAPE = COMMON_FUNCTIONS - {"Reciprocal"} | {"Cast", "Identity", "Not", "Softmax"}


class _Unknown(Exception):
    pass


def has_size_rule(node: ir.Node) -> bool:
    return not node.domain and node.op_type in _RULES


def result_sizes(node: ir.Node) -> list[Dimension] | None:
    """The dimensions of the first output. None when not even its rank is known."""
    try:
        found = _RULES[node.op_type](node)
    except (_Unknown, IndexError, OverflowError, TypeError, ValueError):  # or an invalid node
        return None
    return [None if isinstance(item, int) and not 0 <= item < 2**63 else item for item in found]


def _sizes(node: ir.Node, position: int = 0) -> list[Dimension]:
    if (found := sizes_of(named_input(node, position))) is None:
        raise _Unknown
    return found


def _items(node: ir.Node, name: str, default: Any = None) -> list[Any]:
    """A list of integers that is an input or, at an old opset, an attribute."""
    value = named_input(node, name)
    found = attribute(node, name, default) if value is None else contents(value)
    if found is None:
        raise _Unknown
    return list(found) if value is None else list(found.flat)


def _reshape(node: ir.Node) -> list[Dimension]:
    before = sizes_of(node.inputs[0])
    wanted = _items(node, "shape")
    for axis, item in enumerate(wanted):
        if item == 0 and not attribute(node, "allowzero"):
            wanted[axis] = None if before is None else before[axis]
        elif isinstance(item, Symbolic) and not size.is_at_least(item, 0):
            wanted[axis] = None  # it may turn out to be -1
    # The number of elements stays, which gives the one size that is left.
    free = [axis for axis, item in enumerate(wanted) if item in (-1, None)]
    if len(free) == 1 and before is not None:
        others = wanted[: free[0]] + wanted[free[0] + 1 :]
        if wanted[free[0]] == -1 or all(isinstance(item, int) for item in others):
            common = [item for item in set(others) if before.count(item) == others.count(item)]
            total, rest = ([i for i in items if i not in common] for items in (before, others))
            known = None not in common
            wanted[free[0]] = (
                size.divide(size.product(total), size.product(rest)) if known else None
            )
    return wanted


def _flatten(node: ir.Node) -> list[Dimension]:
    sizes, axis = _sizes(node), attribute(node, "axis")
    return [size.product(sizes[:axis]), size.product(sizes[axis:])]


def _concat(node: ir.Node) -> list[Dimension]:
    shapes = [sizes_of(value) for value in node.inputs]
    known = [shape for shape in shapes if shape is not None]
    result = [_best(options) for options in zip(*known, strict=True)]
    axis = attribute(node, "axis")
    result[axis] = 0
    for shape in shapes:
        result[axis] = size.add(result[axis], None if shape is None else shape[axis])
    return result


def _best(options: tuple[Dimension, ...]) -> Dimension:
    return min(options, key=lambda item: (not isinstance(item, int), item is None))


def _slice(node: ir.Node) -> list[Dimension]:
    sizes, starts, ends = _sizes(node), _items(node, "starts"), _items(node, "ends")
    axes, steps = _items(node, "axes", range(len(starts))), _items(node, "steps", [1] * len(starts))
    if not all(isinstance(axis, int) for axis in axes):
        return [None] * len(sizes)
    for axis, start, end, step in zip(axes, starts, ends, steps, strict=True):
        sizes[axis] = _sliced(sizes[axis], start, end, step)
    return sizes


def _sliced(length: Dimension, start: Any, end: Any, step: Any) -> Dimension:
    if isinstance(length, int) and all(isinstance(item, int) for item in (start, end, step)):
        return len(range(length)[max(start, -length) : end : step])
    if step == -1 and start == -1 and size.is_at_least(-_TO_THE_END, end):
        return length
    if step != 1:
        return None
    return size.maximum(size.subtract(_clamped(end, length), _clamped(start, length)), 0)


def _clamped(index: Dimension, length: Dimension) -> Dimension:
    if size.is_at_least(index, _TO_THE_END):
        return length
    if size.is_at_least(index, 0):
        return size.minimum(index, length)
    return size.maximum(size.add(length, index), 0) if size.is_at_least(-1, index) else None


def _range(node: ir.Node) -> list[Dimension]:
    if node.outputs[0].dtype not in (ir.DataType.INT32, ir.DataType.INT64):
        raise _Unknown
    (start,), (limit,), (delta,) = (_items(node, name) for name in ("start", "limit", "delta"))
    if all(isinstance(item, int) for item in (start, limit, delta)):
        return [len(range(start, limit, delta))]
    return [size.maximum(size.subtract(limit, start), 0) if delta == 1 else None]


def _resize(node: ir.Node) -> list[Dimension]:
    sizes, wanted = _sizes(node), named_input(node, "sizes")
    axes = attribute(node, "axes", range(len(sizes)))
    if attribute(node, "keep_aspect_ratio_policy", "stretch") != "stretch":
        raise _Unknown
    if wanted is not None and dims(wanted) != (0,):
        for axis, item in zip(axes, _items(node, "sizes"), strict=True):
            sizes[axis] = item
        return sizes
    scales = constant(named_input(node, "scales"))
    crops = attribute(node, "coordinate_transformation_mode") == "tf_crop_and_resize"
    if scales is None or crops or (scales != scales.round()).any():
        raise _Unknown
    for axis, scale in zip(axes, scales.tolist(), strict=True):
        sizes[axis] = size.multiply(sizes[axis], int(scale))
    return sizes


def _pad(node: ir.Node) -> list[Dimension]:
    sizes, pads = _sizes(node), _items(node, "pads")
    axes = _items(node, "axes", range(len(sizes)))
    for axis, before, after in zip(axes, pads[: len(axes)], pads[len(axes) :], strict=True):
        sizes[axis] = size.add(sizes[axis], size.add(before, after))
    return sizes


def _tile(node: ir.Node) -> list[Dimension]:
    repeats = _items(node, "repeats")
    sizes = sizes_of(node.inputs[0]) or [None] * len(repeats)
    return [size.multiply(a, b) for a, b in zip(sizes, repeats, strict=True)]


def _gather(node: ir.Node) -> list[Dimension]:
    sizes = _sizes(node)
    axis = range(len(sizes))[attribute(node, "axis")]
    return [*sizes[:axis], *_sizes(node, 1), *sizes[axis + 1 :]]


def _matmul(node: ir.Node) -> list[Dimension]:
    (*left, rows, _), (*right, _, columns) = _sizes(node), _sizes(node, 1)
    return [*size.broadcast([left, right]), rows, columns]


def _transpose(node: ir.Node) -> list[Dimension]:
    sizes, perm = _sizes(node), attribute(node, "perm")
    return sizes[::-1] if perm is None else [sizes[axis] for axis in perm]


def _unsqueeze(node: ir.Node) -> list[Dimension]:
    sizes, axes = _sizes(node), _items(node, "axes")
    positions = range(len(sizes) + len(axes))
    for axis in sorted(positions[axis] for axis in axes):
        sizes.insert(axis, 1)
    return sizes


def _broadcast(node: ir.Node) -> list[Dimension]:
    if "broadcast" in node.attributes:  # the one-sided kind, before opset 7
        return _sizes(node)
    return size.broadcast([_sizes(node, position) for position in range(len(node.inputs))])


_RULES: dict[str, Callable[[ir.Node], list[Dimension]]] = {
    **dict.fromkeys(_BROADCASTING, _broadcast),
    **dict.fromkeys(_SAME_SHAPE, _sizes),
    "Concat": _concat,
    "ConstantOfShape": lambda node: _items(node, "input"),
    "Expand": lambda node: size.broadcast([_sizes(node), _items(node, "shape")]),
    "Flatten": _flatten,
    "Gather": _gather,
    "MatMul": _matmul,
    "Pad": _pad,
    "Range": _range,
    "Reshape": _reshape,
    "Resize": _resize,
    "Slice": _slice,
    "Tile": _tile,
    "Transpose": _transpose,
    "Unsqueeze": _unsqueeze,
}
