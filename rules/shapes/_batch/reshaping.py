"""Follows the batch through operators that read a shape or are given one."""

import math
from collections.abc import Callable

import numpy as np
import onnx_ir as ir

from onnxfix.graph import Expr, attribute
from onnxfix.graph.traits import VIEWS
from onnxfix.rewrite.rule import DeclinedAt
from onnxfix.sizing.dry_run.moves import slices
from onnxfix.sizing.dry_run.visit import Unknown, Visit
from onnxfix.sizing.formulas import Formula

from ..._lib import INT64
from .labels import Signature, aligned, follow
from .tracker import Place, Tracker, with_entry, works_along_batch

_TO_THE_END = 2**31 - 1


def _listed(tracker: Tracker, node: ir.Node, name: str, default: object = None) -> list[Formula]:
    try:
        return Visit(tracker.run, node, 1, False).items(name, default)
    except Unknown:
        raise DeclinedAt(node, f"its {name} are only known at run time") from None


def _data_place(tracker: Tracker, node: ir.Node) -> Place:
    if any(value in tracker.places for value in node.inputs[1:]):
        raise DeclinedAt(node, "a setting of it would differ from item to item")
    return tracker.places[node.inputs[0]]


def _view(tracker: Tracker, node: ir.Node) -> None:
    place, result = _data_place(tracker, node), node.outputs[0]
    natural = _as_written(tracker, node, place)
    found = tracker.places[result] = _after_view(tracker, node, place, natural)
    after = tracker.formulas(result)
    if _is_transposition(tracker, node, found):
        _transpose(tracker, node, place)
        return
    wanted = _listed(tracker, node, "shape") if node.op_type == "Reshape" else None
    copies = (
        []
        if wanted is None or attribute(node, "allowzero")
        else [a for a, n in enumerate(wanted) if n == 0]
    )
    is_copied = place.axis in copies
    if wanted is None and found.axis == natural:
        return
    if wanted is not None and (found.axis == place.axis if is_copied else wanted[found.axis] == -1):
        return
    if all(isinstance(size, int) and size for axis, size in enumerate(after) if axis != found.axis):
        static = [-1 if axis == found.axis else size for axis, size in enumerate(after)]
        if wanted is None:
            tracker.change_result(node, lambda x: x.op.Reshape(x, static))
        else:
            tracker.change_input(node, 1, lambda shape: shape.op.constant(static, INT64))
    elif wanted is not None and not is_copied and found.axis not in copies:

        def scaled(shape: Expr) -> Expr:
            entry = shape.op(tracker.count)
            if after[found.axis] != tracker.size:
                entry = shape.slice(0, found.axis, found.axis + 1) / tracker.size * entry
            return with_entry(shape, found.axis, entry, len(after))

        tracker.change_input(node, 1, scaled)
    else:
        raise DeclinedAt(node, "it drops the batch's axis, and the others are dynamic")


def _is_transposition(tracker: Tracker, node: ir.Node, found: Place) -> bool:
    """Optimisers write a Transpose that only moves a batch of 1 as a Reshape."""
    before, after = tracker.formulas(node.inputs[0]), tracker.formulas(node.outputs[0])
    is_alone = before[tracker.places[node.inputs[0]].axis] == 1
    is_convolved = any(reader.op_type == "Conv" for reader in node.outputs[0].consumers())
    if node.op_type != "Reshape" or not is_alone or after[found.axis] == 1 or is_convolved:
        return False
    return 0 < after.count(1) <= before.count(1) and all(isinstance(n, int) for n in after)


def _transpose(tracker: Tracker, node: ir.Node, place: Place) -> None:
    rest = tracker.formulas(node.outputs[0])
    rest.pop(axis := rest.index(1))
    tracker.places[node.outputs[0]] = Place(axis)

    def moved(x: Expr) -> Expr:
        first = x.transpose([place.axis, *(n for n in range(x.rank) if n != place.axis)])
        order = [*range(1, axis + 1), 0, *range(axis + 1, len(rest) + 1)]
        return x.op.Reshape(first, [-1, *rest]).transpose(order)

    tracker.change_result(node, moved)


def _as_written(tracker: Tracker, node: ir.Node, place: Place) -> int | None:
    """The axis that the batch goes to if the node stays as it is. None if it would be lost."""
    rank = len(tracker.sizes(node.inputs[0]))
    if node.op_type == "Flatten":
        return int(place.axis not in range(rank)[: attribute(node, "axis")])
    if node.op_type == "Unsqueeze":
        axes = _listed(tracker, node, "axes")
        added = {axis % (rank + len(axes)) for axis in axes}
        return [axis for axis in range(rank + len(axes)) if axis not in added][place.axis]
    axes = _listed(tracker, node, "axes", []) if node.op_type == "Squeeze" else []
    dropped = {axis % rank for axis in axes}
    return (
        None
        if not axes or place.axis in dropped
        else place.axis - sum(a < place.axis for a in dropped)
    )


def _after_view(tracker: Tracker, node: ir.Node, place: Place, natural: int | None) -> Place:
    """Elements keep their order, so the batch keeps the number of runs that come before it.

    A batch of 1 could join either neighbour. An axis of its own is best, and the last one is worst,
    since most layers work along that.
    """
    before, after = tracker.sizes(node.inputs[0]), tracker.sizes(node.outputs[0])
    runs = math.prod(before[: place.axis]) * place.outer
    options = [
        Place(axis, runs // earlier)
        for axis, size in enumerate(after)
        if (earlier := math.prod(after[:axis])) and runs % earlier == 0
        if runs and earlier * size % (runs * tracker.size) == 0
    ]
    if not options:
        raise DeclinedAt(node, "it cuts the batch up or drops its axis, so the items would mix")

    def badness(option: Place) -> tuple[bool, ...]:
        is_shared = after[option.axis] != tracker.size
        is_last = is_shared and option.axis == len(after) - 1
        return is_shared, is_last, option.outer != 1, option.axis != natural

    return min(options, key=badness)


def _shape(tracker: Tracker, node: ir.Node) -> None:
    """It goes on giving the shape as exported, since whatever follows was traced with that."""
    place, shape = tracker.places[node.inputs[0]], tracker.formulas(node.inputs[0])
    part = slice(attribute(node, "start"), attribute(node, "end"))
    axes = range(len(shape))[part]
    if all(isinstance(size, int) for size in shape[part]):
        numbers = math.prod(shape) if node.op_type == "Size" else shape[part]
        tracker.change_result(node, lambda x: x.op.constant(np.array(numbers, np.int64)))
    elif place.axis in axes:

        def as_exported(x: Expr) -> Expr:
            whole, entry = x.op.Shape(x), shape[place.axis]
            if not isinstance(entry, int):
                entry = (
                    whole.slice(0, place.axis, place.axis + 1) / x.op(tracker.count) * tracker.size
                )
            sizes = with_entry(whole, place.axis, entry, len(shape))
            if node.op_type == "Size":
                return x.op.ReduceProd(sizes, keepdims=0)
            return sizes if len(axes) == len(shape) else sizes.slice(0, axes.start, axes.stop)

        tracker.change_result(node, as_exported)


def _expand(tracker: Tracker, node: ir.Node) -> None:
    place, wanted = _data_place(tracker, node), _listed(tracker, node, "shape")
    before, after = tracker.sizes(node.inputs[0]), tracker.sizes(node.outputs[0])
    follow(tracker, node, Signature([aligned(len(before))], [aligned(len(after))], True))
    entry = len(wanted) - len(before) + place.axis
    if entry >= 0 and wanted[entry] != 1:
        tracker.change_input(node, 1, lambda shape: with_entry(shape, entry, 1, len(wanted)))


def _resize(tracker: Tracker, node: ir.Node) -> None:
    place = _unchanged_axis(tracker, node)
    rank = len(tracker.sizes(node.inputs[0]))
    axes = [axis % rank for axis in attribute(node, "axes") or range(rank)]
    if place.axis in axes and Visit(tracker.run, node, 1, False).has("sizes"):

        def own_size(sizes: Expr) -> Expr:
            entry = sizes.op.input(0).dim(place.axis)
            return with_entry(sizes, axes.index(place.axis), entry, len(axes))

        tracker.change_input(node, 3, own_size)


def _slice(tracker: Tracker, node: ir.Node) -> None:
    place = _unchanged_axis(tracker, node)
    try:
        cuts = slices(Visit(tracker.run, node, 1, False))
    except Unknown:
        raise DeclinedAt(node, "its bounds are only known at run time") from None
    rank = len(tracker.sizes(node.inputs[0]))
    for entry, (axis, start, end, step) in enumerate(cuts):
        if axis % rank != place.axis:
            continue
        if (start, step) != (0, 1) or (len(node.inputs) == 1 and end < _TO_THE_END):
            raise works_along_batch(node)
        if tracker.run.typical(end) < _TO_THE_END:
            tracker.change_input(
                node,
                2,
                lambda ends, entry=entry: with_entry(ends, entry, _TO_THE_END, len(cuts)),  # type: ignore[misc]
            )


def _pad(tracker: Tracker, node: ir.Node) -> None:
    place, pads = _unchanged_axis(tracker, node), _listed(tracker, node, "pads")
    rank = len(tracker.sizes(node.inputs[0]))
    axes = _listed(tracker, node, "axes", range(rank))
    if any(axis % rank == place.axis and pad != 0 for axis, pad in zip(axes, pads, strict=False)):
        raise works_along_batch(node)


def _unchanged_axis(tracker: Tracker, node: ir.Node) -> Place:
    place = _data_place(tracker, node)
    before, after = tracker.formulas(node.inputs[0]), tracker.formulas(node.outputs[0])
    if before[place.axis] != after[place.axis]:
        raise works_along_batch(node)
    tracker.places[node.outputs[0]] = place
    return place


FOLLOWERS: dict[str, Callable[[Tracker, ir.Node], object]] = {
    **dict.fromkeys(VIEWS - {"Identity"}, _view),
    **dict.fromkeys(("Shape", "Size"), _shape),
    **dict.fromkeys(("Tile", "Upsample"), _unchanged_axis),
    "Expand": _expand,
    "Pad": _pad,
    "Resize": _resize,
    "Slice": _slice,
}
