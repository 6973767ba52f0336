"""Whether a node runs on any values, so that it may be run where the model would have skipped it.

The answer is a proof from symbolic sizes and constants. An operator that is not listed may fail.
"""

from collections.abc import Callable, Sequence

import numpy as np
import onnx_ir as ir

from onnxfix.errors import Declined
from onnxfix.graph.analysis.bounds import bounds, within
from onnxfix.graph.analysis.constants import constant, is_constant, parameter, scalar
from onnxfix.graph.analysis.contents import contents
from onnxfix.graph.analysis.match import Op, match
from onnxfix.graph.dimensions import Dimension, equal, is_at_least, product, sizes_of
from onnxfix.graph.labels import operator
from onnxfix.graph.schemas import attribute, named_input
from onnxfix.graph.scopes import with_inner
from onnxfix.graph.traits import (
    ELEMENTWISE,
    NORMS,
    POOLS,
    REDUCTIONS,
    SELECTIONS,
    VIEWS,
    operator_set,
)
from onnxfix.graph.values import dims, producer
from onnxfix.graph.walks import behind

# Their inputs after the first are settings.
_ON_ONE_TENSOR = REDUCTIONS | operator_set("""
    Clip CumSum Flatten Identity LogSoftmax NonZero Shape Size Softmax Tile Transpose Trilu Unique
    Unsqueeze
""")
# No value that they read can be out of range.
_BY_SHAPE_ALONE = NORMS | POOLS
_BY_SHAPE_ALONE |= operator_set("""
    ArgMax ArgMin BatchNormalization Conv ConvTranspose DepthToSpace Einsum Gemm GlobalAveragePool
    GlobalMaxPool PRelu SpaceToDepth
""")
_BY_SHAPE_AND_SETTINGS = operator_set("Pad Resize")
_KEPT_BOXES = Op("Gather", Op("NonMaxSuppression", "boxes"), 2, axis=1)
_TRUE_PLACES = Op("Transpose", Op("NonZero", "mask"), perm=[1, 0])


def may_fail(node: ir.Node) -> bool:
    try:
        return not _always_runs(node)
    except (Declined, IndexError):
        return True


def _always_runs(node: ir.Node) -> bool:
    name = operator(node)
    if name in _CHECKS:
        return _CHECKS[name](node)
    if name in ELEMENTWISE:
        return _broadcasts(*map(_sizes, node.inputs))
    has_settings = all(value is None or is_constant(value) for value in node.inputs[1:])
    if name in _ON_ONE_TENSOR:
        return has_settings and dims(node.inputs[0]) is not None
    by_shape = name in _BY_SHAPE_ALONE or (name in _BY_SHAPE_AND_SETTINGS and has_settings)
    tensors = (value for value in (*node.inputs, node.outputs[0]) if value is not None)
    return by_shape and all(_is_filled(value) or is_constant(value) for value in tensors)


def _sizes(value: ir.Value | None) -> list[Dimension]:
    if (sizes := sizes_of(value)) is None:
        raise Declined("a rank is unknown")
    return sizes


def _items(value: ir.Value | None) -> list[Dimension]:
    if (found := contents(value)) is None:
        raise Declined("a shape is unknown")
    return list(found.flat)


def _is_filled(value: ir.Value) -> bool:
    return all(isinstance(size, int) and size > 0 for size in _sizes(value))


def _agree(sizes: Sequence[Dimension]) -> bool:
    return all(equal(sizes[0], other) for other in sizes[1:])


def _broadcasts(*shapes: list[Dimension]) -> bool:
    axes = range(1, max(map(len, shapes)) + 1)
    return all(_agree([s[-a] for s in shapes if len(s) >= a and s[-a] != 1]) for a in axes)


def _divides(node: ir.Node) -> bool:
    """The lowest integer divided by -1 overflows."""
    dtype, divisor = node.outputs[0].dtype, constant(node.inputs[1])
    is_defined = dtype is not None and dtype.is_floating_point()
    is_defined = is_defined or (divisor is not None and not np.isin(divisor, (0, -1)).any())
    return is_defined and _broadcasts(*map(_sizes, node.inputs))


def _concatenates(node: ir.Node) -> bool:
    shapes = list(map(_sizes, node.inputs))
    joined = range(len(shapes[0]))[attribute(node, "axis")]
    return all(
        _agree([s[axis] for s in shapes]) for axis in range(len(shapes[0])) if axis != joined
    )


def _gathers(node: ir.Node) -> bool:
    data, indices = node.inputs
    assert indices is not None
    length = _sizes(data)[attribute(node, "axis")]
    if isinstance(length, int) and within(bounds(indices), (-length, length - 1)):
        return True
    return all(is_at_least(length, size) for size in _searched_sizes(indices))


def _searched_sizes(indices: ir.Value) -> list[Dimension]:
    """The sizes of the axes on which a selection found these indices."""
    if kept := match(_KEPT_BOXES, behind(indices, *SELECTIONS - {"Gather"})):
        return _sizes(kept["boxes"])[1:2]
    source = behind(indices, *SELECTIONS)
    if found := producer(source, "NonZero"):
        return _sizes(found.inputs[0])
    if (found := producer(source, "TopK")) and source is found.outputs[-1]:
        return [_sizes(found.inputs[0])[attribute(found, "axis")]]
    raise Declined("an index may have any value")


def _gathers_by_mask(node: ir.Node) -> bool:
    found = match(_TRUE_PLACES, node.inputs[1])
    if found is None or attribute(node, "batch_dims"):
        return False
    data = _sizes(node.inputs[0])
    return all(is_at_least(data[axis], size) for axis, size in enumerate(_sizes(found["mask"])))


def _ranks(node: ir.Node) -> bool:
    """K is at most the length, or is the least of some numbers of which one is."""
    length, given = _sizes(node.inputs[0])[attribute(node, "axis")], named_input(node, "K")
    counts = [attribute(node, "k")] if given is None else _items(given)
    least = producer(behind(given, *VIEWS), "Min")
    ceilings = [item for value in least.inputs for item in _items(value)] if least else counts
    return is_at_least(counts[0], 0) and any(is_at_least(length, most) for most in ceilings)


def _multiplies(node: ir.Node) -> bool:
    left, right = map(_sizes, node.inputs)
    return _agree([left[-1], right[-2:][0]]) and _broadcasts(left[:-2], right[:-2])


def _reshapes(node: ir.Node) -> bool:
    before, wanted = _sizes(node.inputs[0]), _items(named_input(node, "shape"))
    if not attribute(node, "allowzero"):
        # A size that turns out to be 0 would copy the input's.
        wanted = [before[axis] if size == 0 else size for axis, size in enumerate(wanted)]
        copies = (size in before[axis : axis + 1] for axis, size in enumerate(wanted))
        if not all(c or isinstance(size, int) for c, size in zip(copies, wanted, strict=True)):
            return False
    if -1 not in wanted:
        return _agree([product(before), product(wanted)])
    given = product(size for size in wanted if size != -1)
    fixed = product(size for size in before if isinstance(size, int))
    return isinstance(given, int) and isinstance(fixed, int) and given > 0 and fixed % given == 0


def _squeezes(node: ir.Node) -> bool:
    sizes = _sizes(node.inputs[0])
    return all(sizes[axis] == 1 for axis in parameter(node, "axes", []))


def _slices(node: ir.Node) -> bool:
    parameter(node, "axes", [])
    return dims(node.inputs[0]) is not None and 0 not in parameter(node, "steps", [])


def _splits(node: ir.Node) -> bool:
    length, parts = _sizes(node.inputs[0])[attribute(node, "axis")], parameter(node, "split", [])
    return isinstance(length, int) and (sum(parts) == length or not parts)


def _fills(node: ir.Node) -> bool:
    return all(is_at_least(size, 0) for size in _items(node.inputs[0]))


def _expands(node: ir.Node) -> bool:
    wanted = _items(node.inputs[1])
    return all(is_at_least(s, 0) for s in wanted) and _broadcasts(_sizes(node.inputs[0]), wanted)


def _counts(node: ir.Node) -> bool:
    """A length that comes from data may be beyond any memory."""
    ends = (*_items(node.inputs[0]), *_items(node.inputs[1]))
    return bool(scalar(node.inputs[2])) and None not in ends


def _suppresses(node: ir.Node) -> bool:
    boxes, scores = _sizes(node.inputs[0]), _sizes(node.inputs[1])
    overlap = named_input(node, "iou_threshold")
    fits = _agree([boxes[0], scores[0]]) and _agree([boxes[1], scores[2]]) and boxes[2] == 4
    return fits and (overlap is None or within(bounds(overlap), (0, 1)))


def _branches_run(node: ir.Node) -> bool:
    return product(_sizes(node.inputs[0])) == 1 and not any(map(may_fail, with_inner(node)[1:]))


_CHECKS: dict[str, Callable[[ir.Node], bool]] = {
    "Concat": _concatenates,
    "Constant": lambda node: True,
    "ConstantOfShape": _fills,
    "Div": _divides,
    "Expand": _expands,
    "Gather": _gathers,
    "GatherND": _gathers_by_mask,
    "If": _branches_run,
    "MatMul": _multiplies,
    "Mod": _divides,
    "NonMaxSuppression": _suppresses,
    "Range": _counts,
    "Reshape": _reshapes,
    "Slice": _slices,
    "Split": _splits,
    "Squeeze": _squeezes,
    "TopK": _ranks,
}
