"""Follows the batch through gathers and scatters, whose indices may name the one item by number."""

from collections.abc import Callable

import numpy as np
import onnx_ir as ir

from onnxfix.graph import Expr, attribute
from onnxfix.rewrite.rule import DeclinedAt

from ..._lib import along, as_scalar
from .labels import Signature, follow
from .tracker import Place, Tracker, works_along_batch


def _gather(tracker: Tracker, node: ir.Node) -> None:
    data, indices = (range(len(tracker.sizes(value))) for value in node.inputs)
    axis, place = attribute(node, "axis") % len(data), tracker.places.get(node.inputs[0])
    if place is not None and place.axis == axis:
        row = _offset_indices(tracker, node, place, len(indices), np.array(1))
        tracker.places[node.outputs[0]] = Place(axis + row)
        return
    own, picked = [("data", n) for n in data], [("index", n) for n in indices]
    result = [*own[:axis], *picked, *own[axis + 1 :]]
    follow(tracker, node, Signature([own, picked], [result]))


def _by_coordinates(tracker: Tracker, node: ir.Node) -> None:
    """GatherND and ScatterND."""
    data, (*leading, depth) = tracker.sizes(node.inputs[0]), tracker.sizes(node.inputs[1])
    shared, place = attribute(node, "batch_dims", 0), tracker.places.get(node.inputs[0])
    rows, slab = [("index", n) for n in range(len(leading))], [*range(shared + depth, len(data))]
    whole, is_scatter = [*rows[:shared], *[None] * depth, *slab], node.op_type == "ScatterND"
    updates = tracker.places.get(node.inputs[2]) if is_scatter else None
    if (
        place is None
        and is_scatter
        and data[0] == tracker.size
        and (updates is None or updates.axis < len(leading))
    ):
        place = Place(0)
        tracker.conform(node, 0, place, tracker.size, broadcasts=False)
    if place is None or whole[place.axis] is not None:
        operands = [whole, [*rows, None], [*rows, *slab]]
        follow(tracker, node, Signature(operands, [whole if is_scatter else [*rows, *slab]]))
        return
    row = _offset_indices(
        tracker, node, place, len(leading), np.arange(depth) == place.axis - shared
    )
    if is_scatter:
        tracker.conform(node, 2, Place(row), tracker.size, broadcasts=False)
    tracker.places[node.outputs[0]] = place if is_scatter else Place(row)


def _offset_indices(
    tracker: Tracker, node: ir.Node, place: Place, rows: int, coordinate: np.ndarray
) -> int:
    """Have each item's indices point into that item. Returns the indices' axis for the batch."""
    sizes, own = tracker.sizes(node.inputs[1]), tracker.places.get(node.inputs[1])
    row = 0 if own is None else own.axis
    if tracker.size > 1 or place.outer > 1 or row >= rows or sizes[row] != 1:
        raise works_along_batch(node)
    if node.op_type != "Gather" and attribute(node, "batch_dims"):
        raise DeclinedAt(node, "the batch cannot be followed through its batch_dims")

    def offset(indices: Expr) -> Expr:
        op = indices.op
        count = op(tracker.count)
        stride = (op.vector(op.input(0).dim(place.axis)) / count).cast(indices.dtype)
        items = op.Range(0, as_scalar(op, count), 1).cast(indices.dtype)
        from_end = (indices < 0).cast(indices.dtype)
        shift = (along(items, row, len(sizes)) + from_end) * stride
        return indices + shift * coordinate.astype(indices.dtype.numpy())

    tracker.change_input(node, 1, offset)
    return row


FOLLOWERS: dict[str, Callable[[Tracker, ir.Node], object]] = {
    "Gather": _gather,
    "GatherND": _by_coordinates,
    "ScatterND": _by_coordinates,
}
