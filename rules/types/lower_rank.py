import itertools
from collections.abc import Collection, Hashable, Sequence

import onnx_ir as ir

from onnxfix.graph import Builder, Expr, attribute, constant, parameter
from onnxfix.graph.traits import ELEMENTWISE, REDUCTIONS, VIEWS, operator_set
from onnxfix.rewrite import Context, Declined, Lowering, Stage
from onnxfix.targets.element_types import MAX_RANK

from .._lib import Size, product
from ._axes import elements, is_high, is_one, merged, reshaped, sizes_after, sizes_of

_ALONG_AXES = operator_set("Concat Gather LogSoftmax Slice Softmax Split")
_OTHERS = operator_set("Clip Expand Shape Size Transpose")
# Moving three axes cuts the rest into four runs, behind the one that is already in place.
_AXES_PER_STEP = 3
_FIRST_OPSET_WITH_ONE_SOFTMAX_AXIS = 13


class LowerRank(Lowering):
    """Merge axes so that no tensor has more than 8.

    Patch and window layouts often pass through rank 9 or 10. Axes that an operator treats alike
    are merged, and a Transpose that still has too many is done in several steps, each of which
    copies the tensor. Dynamic sizes are supported. The model's own inputs and outputs cannot be
    fixed, nor can a broadcast that alternates over more than 8 axes.
    """

    name = "lower-rank"
    stage = Stage.FALLBACK
    operators = VIEWS | ELEMENTWISE | REDUCTIONS | _ALONG_AXES | _OTHERS
    limits = ("high-rank",)
    example = """
        g (float[1,256] x) => (float[16,16] y)
        <int64[9] s = {1, 2, 2, 2, 2, 2, 2, 2, 2}, int64[2] o = {16, 16}> {
            r = Reshape(x, s) t = Transpose<perm=[0,1,4,7,5,8,3,2,6]>(r) y = Reshape(t, o)
        }
    """
    near_miss = """
        g (float[2,2,2,2,2,2,2,2] x) => (float[2,2,2,2,2,2,2,2] y) { y = Transpose(x) }
    """

    def detect(self, node: ir.Node, context: Context) -> str | None:
        if not any(map(is_high, (*node.inputs, *node.outputs))):
            return None
        if node.op_type in VIEWS and is_high(node.outputs[0]):
            return None  # it dies once its readers look through it
        return super().detect(node, context)

    def fix(self, node: ir.Node, op: Builder, context: Context) -> Expr | list[Expr]:
        if node.op_type in ELEMENTWISE:
            return _elementwise(node, op)
        x = op.input(0)
        if node.op_type in VIEWS:
            return reshaped(x, sizes_after(node, op))
        if node.op_type in REDUCTIONS:
            return _reduce(node, op, x)
        match node.op_type:
            case "Transpose":
                return _transpose(x, attribute(node, "perm", list(range(x.rank))[::-1]))
            case "Shape":
                return op.vector(*sizes_of(x)[attribute(node, "start") : attribute(node, "end")])
            case "Size":
                return op.Size(elements(x))
            case "Clip":
                return reshaped(op.again(elements(x))[0], sizes_of(x))
            case "Expand":
                return _expand(op, x)
        return _along_axes(node, op, x)


def _runs(kinds: Sequence[Hashable]) -> list[list[int]]:
    """The positions, grouped where neighbours are of one kind."""
    return [list(run) for _, run in itertools.groupby(range(len(kinds)), kinds.__getitem__)]


def _transpose(x: Expr, perm: list[int]) -> Expr:
    sizes = sizes_of(x)
    wanted = [axis for axis in perm if not is_one(sizes[axis])]
    order = sorted(wanted)
    placed = 0
    while order != wanted:
        step = wanted
        if len(_blocks(order, wanted)) > MAX_RANK:
            placed += _AXES_PER_STEP
            step = wanted[:placed] + [axis for axis in order if axis not in wanted[:placed]]
        after = _blocks(order, step)
        before = sorted(after, key=lambda block: order.index(block[0]))
        x, order = merged(x, sizes, before).transpose(list(map(before.index, after))), step
    return reshaped(x, [sizes[axis] for axis in perm])


def _blocks(order: list[int], wanted: list[int]) -> list[list[int]]:
    """`wanted`, cut into runs of axes that are neighbours in `order` too."""
    shifts = [order.index(axis) - position for position, axis in enumerate(wanted)]
    return [[wanted[position] for position in run] for run in _runs(shifts)]


def _elementwise(node: ir.Node, op: Builder) -> Expr:
    operands = [op(value) for value in node.inputs]
    shapes = [sizes_of(x) for x in operands]
    shapes, groups, result = _broadcast(op, shapes)
    inputs = [merged(x, shape, groups) for x, shape in zip(operands, shapes, strict=True)]
    return reshaped(op.again(*inputs)[0], result)


def _expand(op: Builder, x: Expr) -> Expr:
    shape = op.input(1)
    known = constant(shape.value)
    asked: list[Size] = (
        [op.Gather(shape, [n]) for n in range(shape.static_dim(0))]
        if known is None
        else known.tolist()
    )
    (own, _), groups, result = _broadcast(op, [sizes_of(x), asked])
    target = op.vector(*(product([result[axis] for axis in group]) for group in groups))
    return reshaped(op.Expand(merged(x, own, groups), target), result)


def _broadcast(
    op: Builder, shapes: list[list[Size]]
) -> tuple[list[list[Size]], list[list[int]], list[Size]]:
    """The shapes at one rank, the groups of axes that broadcast alike, and the result's shape."""
    rank = max(map(len, shapes))
    shapes = [[1] * (rank - len(shape)) + shape for shape in shapes]
    kinds: list[Hashable] = []
    result: list[Size] = []
    for axis, sizes in enumerate(zip(*shapes, strict=True)):
        size, *others = [size for size in sizes if not is_one(size)] or [1]
        # A dynamic size may turn out to be 1, and then broadcasts unlike its neighbours.
        unsure = bool(others) and not all(isinstance(size, int) for size in sizes)
        kind = axis if unsure else tuple(map(is_one, sizes))
        kinds.append(kinds[-1] if kinds and is_one(size) else kind)
        for other in others if unsure else ():
            size = op.Where(op.Equal(op.vector(size), 1), op.vector(other), op.vector(size))
        result.append(size)
    return shapes, _runs(kinds), result


def _reduce(node: ir.Node, op: Builder, x: Expr) -> Expr:
    sizes = sizes_of(x)
    axes = {axis % x.rank for axis in parameter(node, "axes") or ()}
    if not axes and attribute(node, "noop_with_empty_axes"):
        return reshaped(op.again(elements(x))[0], sizes)
    reduced = [not axes or axis in axes for axis in range(x.rank)]
    groups = _runs(reduced)
    new_axes = [position for position, group in enumerate(groups) if reduced[group[0]]]
    (result,) = op.call(node.op_type, merged(x, sizes, groups), axes=new_axes)
    keep = attribute(node, "keepdims")
    pairs = zip(sizes, reduced, strict=True)
    return reshaped(result, [1 if gone else size for size, gone in pairs if keep or not gone])


def _around(rank: int, axes: Collection[int]) -> list[list[int]]:
    return _runs([axis if axis in axes else None for axis in range(rank)])


def _along_axes(node: ir.Node, op: Builder, x: Expr) -> list[Expr]:
    if node.op_type == "Slice":
        axes = parameter(node, "axes") or range(op.input("starts").static_dim(0))
    else:
        axes = [attribute(node, "axis")]
    if "Softmax" in node.op_type and op.opset < _FIRST_OPSET_WITH_ONE_SOFTMAX_AXIS:
        raise Declined("before opset 13 it works on several axes")
    axes = [axis % x.rank for axis in axes]
    sizes, groups = sizes_of(x), _around(x.rank, axes)
    new_axes = [groups.index([axis]) for axis in axes]
    data = [op(value) for value in node.inputs[: None if node.op_type == "Concat" else 1]]
    inputs = [merged(each, sizes_of(each), groups) for each in data]
    if node.op_type == "Gather":
        indices, (axis,) = op.input(1), axes
        picked = op.Gather(*inputs, elements(indices).reshape(-1), axis=new_axes[0])
        return [reshaped(picked, [*sizes[:axis], *sizes_of(indices), *sizes[axis + 1 :]])]
    if node.op_type == "Slice":
        ranges = op.input("starts"), op.input("ends"), new_axes, op.optional_input("steps")
        results = [op.Slice(*inputs, *ranges)]
    else:
        results = op.again(*inputs, axis=new_axes[0])
    moved = dict(zip(axes, new_axes, strict=True))
    return [
        reshaped(y, [y.dim(moved[n]) if n in moved else size for n, size in enumerate(sizes)])
        for y in results
    ]
