"""Represents a tensor of too high a rank by its sizes and a reshaped tensor of low rank."""

from collections.abc import Sequence

import onnx_ir as ir

from onnxfix.graph import Builder, Expr, attribute, constant, dims, parameter, producer
from onnxfix.graph.traits import VIEWS
from onnxfix.rewrite import Declined
from onnxfix.targets.element_types import MAX_RANK

from .._lib import Size, product

_FIRST_OPSET_WITH_ALLOWZERO = 14
_LITERAL_SIZES = "literal_sizes"
"""In `Value.meta` of a Reshape's result. It stands for allowzero at an opset that lacks it."""


def is_high(value: ir.Value | None) -> bool:
    return len(dims(value) or ()) > MAX_RANK


def is_one(size: Size) -> bool:
    return isinstance(size, int) and size == 1


def elements(x: Expr) -> Expr:
    """A tensor of low rank with the elements of `x`, in the same order."""
    while is_high(x.value):
        if (array := constant(x.value)) is not None:
            return x.op.constant(array.ravel())
        if (view := producer(x.value, *VIEWS)) is None:
            raise Declined(f"{x.value.name!r} is not a reshaped tensor of rank {MAX_RANK} or less")
        x = x.op(view.inputs[0])
    return x


def reshaped(x: Expr, sizes: Sequence[Size]) -> Expr:
    op, source = x.op, elements(x)
    known = [size if isinstance(size, int) else None for size in sizes]
    if None not in known and list(dims(source.value) or [None]) == known:
        return source
    if op.opset >= _FIRST_OPSET_WITH_ALLOWZERO:
        result = op.Reshape(source, op.vector(*sizes), allowzero=None if all(known) else 1)
    elif len(sizes) <= MAX_RANK:
        result = source.reshape(*(op.vector(0) if size == 0 else size for size in sizes))
    else:  # it dies once its readers look through it
        result = op.Reshape(source, op.vector(*sizes))
        result.value.meta[_LITERAL_SIZES] = True
    result.value.shape = ir.Shape(known)
    return result


def merged(x: Expr, sizes: Sequence[Size], groups: Sequence[Sequence[int]]) -> Expr:
    """`x`, of shape `sizes`, with one axis for each group of neighbouring axes."""
    if len(groups) > MAX_RANK:
        raise Declined(f"its axes do not merge into {MAX_RANK}")
    return reshaped(x, [product([sizes[axis] for axis in group]) for group in groups])


def sizes_of(x: Expr) -> list[Size]:
    """Computed without a Shape of any tensor of high rank."""
    view = producer(x.value, *VIEWS)
    if None not in x.shape or view is None or not is_high(x.value):
        if None in x.shape:
            elements(x)
        return x.sizes()
    return sizes_after(view, x.op)


def sizes_after(view: ir.Node, op: Builder) -> list[Size]:
    source, shape = op(view.inputs[0]), op(view.outputs[0]).shape
    static = [size for size in shape if size is not None]
    if len(static) == len(shape):
        return list(static)
    if len(static) == len(shape) - 1 and all(static):
        rest = op.vector(op.Size(elements(source))) / product(static)
        return [rest if size is None else size for size in shape]
    if view.op_type == "Reshape":
        vector = _resolved_shape(view, op)
        return [op.Gather(vector, [n]) if size is None else size for n, size in enumerate(shape)]
    sizes = sizes_of(source)
    if view.op_type == "Flatten":
        axis = attribute(view, "axis")
        return [product(sizes[:axis]), product(sizes[axis:])]
    axes = parameter(view, "axes", [])
    if view.op_type == "Unsqueeze":
        for axis in sorted(axis % len(shape) for axis in axes):
            sizes.insert(axis, 1)
        return sizes
    dropped = {axis % len(sizes) for axis in axes}
    return [size for axis, size in enumerate(sizes) if axis not in dropped]


def _resolved_shape(reshape: ir.Node, op: Builder) -> Expr:
    """Reshape's shape input, with each 0 and -1 replaced by the size that it stands for."""
    source, shape = op(reshape.inputs[0]), op(reshape.inputs[1])
    rank = op(reshape.outputs[0]).rank
    if not (attribute(reshape, "allowzero") or _LITERAL_SIZES in reshape.outputs[0].meta):
        copied = op.vector(*(*sizes_of(source), *[0] * rank)[:rank])
        shape = op.Where(op.Equal(shape, 0), copied, shape)
    others = op.Max(abs(op.ReduceProd(shape)), 1)
    return op.Where(shape < 0, op.Size(elements(source)) / others, shape)
