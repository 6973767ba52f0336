"""The sizes that operators give and need when they only move elements."""

import functools

from onnxfix.graph import producer
from onnxfix.graph.proto.serialize import DECLARED
from onnxfix.sizing.dry_run.visit import Rule, Shape, Unknown, Visit
from onnxfix.sizing.formulas import Formula, add, call, multiply, product, subtract

_TO_THE_END = 2**31 - 1


def _reshape(visit: Visit) -> list[Shape]:
    wanted, before = visit.items("shape"), visit.tensor(0).shape
    for axis, size in enumerate(wanted):
        if size == 0 and not visit.setting("allowzero"):
            wanted[axis] = None if before is None else before[axis]
    free = [axis for axis, size in enumerate(wanted) if visit.run.typical(size) == -1]
    have, rest = list(before or [None] * (before is None)), []
    for size in (size for axis, size in enumerate(wanted) if axis not in free):
        if size in have and size not in (None, 0):
            have.remove(size)
        else:
            rest.append(size)
    if not free:
        visit.demand("equal", product(have), product(rest))
        return [wanted]
    wanted[free[0]] = quotient = call("//", product(have), product(rest))
    if multiply(quotient, product(rest)) != product(have):
        visit.demand("multiple", product(have), product(rest))
    return [wanted]


def _flatten(visit: Visit) -> list[Shape]:
    shape, axis = visit.shape(), visit.setting("axis")
    return [[product(shape[:axis]), product(shape[axis:])]]


def _squeeze(visit: Visit) -> list[Shape]:
    shape = visit.shape()
    if axes := {axis % len(shape) for axis in visit.items("axes", [])}:
        for axis in axes:
            visit.demand("equal", shape[axis], 1)
        return [[size for axis, size in enumerate(shape) if axis not in axes]]
    kept = [size for size in shape if size != 1]
    _, declared = visit.node.outputs[0].meta.get(DECLARED, (None, None))
    if not all(isinstance(size, int) for size in kept):
        if declared is None or len(declared) != len(kept):
            raise Unknown
        for size in kept:  # at 1, it would lose an axis that it is declared to have
            visit.demand("at least", size, 2 if size != 0 else 0, soft=True)
    return [kept]


def _unsqueeze(visit: Visit) -> list[Shape]:
    shape, axes = visit.shape(), visit.items("axes")
    for axis in sorted(axis % (len(shape) + len(axes)) for axis in axes):
        shape.insert(axis, 1)
    return [shape]


def _transpose(visit: Visit) -> list[Shape]:
    shape, order = visit.shape(), visit.setting("perm")
    return [shape[::-1] if order is None else [shape[axis] for axis in order]]


def _concat(visit: Visit) -> list[Shape]:
    # onnxruntime skips an empty operand, whatever its other sizes.
    shapes = [shape for shape in visit.shapes() if 0 not in shape] or visit.shapes()
    joined = visit.setting("axis") % len(shapes[0])
    if len(visit.node.inputs) > 1:
        visit.appends(0, joined, 0)
    columns = enumerate(zip(*shapes, strict=True))
    return [[functools.reduce(add, c) if a == joined else visit.equal(*c) for a, c in columns]]


def _split(visit: Visit) -> list[Shape]:
    shape, count = visit.shape(), len(visit.node.outputs)
    axis = visit.setting("axis") % len(shape)
    if sizes := visit.items("split", []):
        visit.demand("equal", shape[axis], functools.reduce(add, sizes))
    else:
        if visit.setting("num_outputs") is None:
            visit.demand("multiple", shape[axis], count)
        part = call("//", add(shape[axis], count - 1), count)
        sizes = [*[part] * (count - 1), subtract(shape[axis], multiply(part, count - 1))]
    return [[*shape[:axis], size, *shape[axis + 1 :]] for size in sizes]


def slices(visit: Visit) -> list[tuple[Formula, ...]]:
    """The axis, start, end and step of each cut."""
    starts, ends = visit.items("starts"), visit.items("ends")
    axes, steps = visit.items("axes", range(len(starts))), visit.items("steps", [1] * len(starts))
    return list(zip(axes, starts, ends, steps, strict=True))


def _slice(visit: Visit) -> list[Shape]:
    shape = visit.shape()
    for axis, *cut in slices(visit):
        shape[axis] = None if None in (shape[axis], *cut) else _sliced(visit, shape[axis], *cut)
    return [shape]


def _sliced(visit: Visit, size: Formula, start: Formula, end: Formula, step: Formula) -> Formula:
    typical = visit.run.typical
    if all(isinstance(item, int) for item in (size, start, end, step)):
        return len(range(size)[max(start, -size) : end : step])
    if step == 1 and typical(start) < 0 and typical(end) >= _TO_THE_END:
        return call("min", multiply(start, -1), size)
    if typical(step) < 0:
        return size if (start, step) == (-1, -1) and typical(end) <= -_TO_THE_END else None

    def clamped(index: Formula) -> Formula:
        if abs(typical(index)) >= _TO_THE_END:
            return size if typical(index) > 0 else 0
        if typical(index) < 0:
            return call("max", add(size, index), 0)
        return call("min", index, size) if index != 0 else 0

    span = subtract(clamped(end), clamped(start))
    is_ordered = start == 0 or typical(end) >= _TO_THE_END
    result = call("//", add(span if is_ordered else call("max", span, 0), subtract(step, 1)), step)
    if step != 1:
        visit.run.downsampled.add(result)
    return result


def _gather(visit: Visit) -> list[Shape]:
    shape, indices = visit.shape(), visit.tensor(1)
    axis = visit.setting("axis") % len(shape)
    for index in [indices.last] if indices.items is None else indices.items.flat:
        if index is not None:
            is_from_end = visit.run.typical(index) < 0
            visit.demand(
                "at least", shape[axis], multiply(index, -1) if is_from_end else add(index, 1)
            )
    return [[*shape[:axis], *visit.shape(1), *shape[axis + 1 :]]]


def _gather_nd(visit: Visit) -> list[Shape]:
    shape, (*leading, depth), first = visit.shape(), visit.shape(1), visit.setting("batch_dims", 0)
    packer = producer(visit.node.inputs[1], "Concat")
    if packer is not None and len(packer.inputs) == depth:
        for size, part in zip(shape[first:], filter(None, packer.inputs), strict=False):
            if packer.attributes.get_int("axis") in (-1, len(leading)):
                visit.demand("at least", size, add(visit.run[part].last, 1))
    return [[*leading, *shape[first + depth :]]]


def _scatter_nd(visit: Visit) -> list[Shape]:
    shape, (*leading, depth) = visit.shape(), visit.shape(1)
    for pair in zip(visit.shape(2), [*leading, *shape[depth:]], strict=True):
        visit.equal(*pair)
    return [shape]


def _pad(visit: Visit) -> list[Shape]:
    shape, pads = visit.shape(), visit.items("pads")
    axes = visit.items("axes", range(len(shape)))
    for axis, before, after in zip(axes, pads[: len(axes)], pads[len(axes) :], strict=True):
        if visit.setting("mode") == "reflect" and (before, after) != (0, 0):
            visit.demand("at least", shape[axis], add(call("max", before, after), 1), soft=True)
        shape[axis] = add(shape[axis], add(before, after))
    return [shape]


def _resize(visit: Visit) -> list[Shape]:
    shape = visit.shape()
    axes = visit.setting("axes", range(len(shape)))
    if visit.has("sizes"):
        is_exact = visit.setting("keep_aspect_ratio_policy", "stretch") == "stretch"
        for axis, size in zip(axes, visit.items("sizes"), strict=True):
            if axis == 0 and len(shape) == 4 and is_exact and visit.setting("mode") != "nearest":
                visit.demand("equal", shape[0], size)  # onnxruntime interpolates only the image
            shape[axis] = size if is_exact else None
        return [shape]
    if visit.setting("coordinate_transformation_mode") == "tf_crop_and_resize":
        raise Unknown
    for axis, scale in zip(axes, visit.items("scales"), strict=True):
        if isinstance(scale, float) and scale.is_integer():
            shape[axis] = multiply(shape[axis], int(scale))
        else:
            shape[axis] = call("int", call("float", call("*", shape[axis], scale)))
            visit.demand("at least", shape[axis], 1, soft=True)
    return [shape]


def _range(visit: Visit) -> list[Shape]:
    (start,), (limit,), (delta,) = map(visit.items, ("start", "limit", "delta"))
    if (dtype := visit.node.outputs[0].dtype) is None or not dtype.is_integer():
        count = call("int", call("ceil", call("/", call("-", limit, start), delta)))
    elif delta == 1:
        count = subtract(limit, start)
    else:
        count = multiply(call("//", subtract(start, limit), delta), -1)
    return [[call("max", count, 0)]]


def _tile(visit: Visit) -> list[Shape]:
    return [[multiply(*pair) for pair in zip(visit.shape(), visit.items("repeats"), strict=True)]]


def _depth_to_space(visit: Visit) -> list[Shape]:
    (batch, channels, *image), block = visit.shape(), visit.setting("blocksize")
    return [[batch, call("//", channels, block**2), *(multiply(size, block) for size in image)]]


def _space_to_depth(visit: Visit) -> list[Shape]:
    (batch, channels, *image), block = visit.shape(), visit.setting("blocksize")
    for size in image:
        visit.demand("multiple", size, block)
    smaller = [call("//", size, block) for size in image]
    visit.run.downsampled.update(smaller)
    return [[batch, multiply(channels, block**2), *smaller]]


RULES: dict[str, Rule] = {
    "Concat": _concat,
    "ConstantOfShape": lambda visit: [visit.items("input")],
    "DepthToSpace": _depth_to_space,
    "Expand": lambda visit: [visit.broadcast(visit.shape(), visit.items("shape"))],
    "Flatten": _flatten,
    "Gather": _gather,
    "GatherND": _gather_nd,
    "Pad": _pad,
    "Range": _range,
    "Reshape": _reshape,
    "Resize": _resize,
    "ScatterND": _scatter_nd,
    "Shape": lambda visit: [[len(visit.shape()[visit.setting("start") : visit.setting("end")])]],
    "Slice": _slice,
    "SpaceToDepth": _space_to_depth,
    "Split": _split,
    "Squeeze": _squeeze,
    "Tile": _tile,
    "Transpose": _transpose,
    "Unsqueeze": _unsqueeze,
    "Upsample": _resize,
}
