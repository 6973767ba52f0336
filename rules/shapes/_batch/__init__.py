"""Frees a fixed batch: follows it through the graph, and then rewrites what has it baked in."""

from typing import Any

import onnx_ir as ir

from onnxfix.graph import Builder, all_values, dims, operator, opset_of, runtime_inputs, with_inner
from onnxfix.graph.analysis.constants import forget_constant
from onnxfix.graph.declarations import dimension_name
from onnxfix.graph.editing.builder import NeedsOpset
from onnxfix.graph.editing.edit import remove_if_dead, unused_values
from onnxfix.graph.io.stamp import FreedBatch, record_reshaping, recorded_reshaping
from onnxfix.graph.names import Namer
from onnxfix.graph.proto.serialize import DECLARED
from onnxfix.rewrite import Declined
from onnxfix.rewrite.rule import DeclinedAt
from onnxfix.sizing.dry_run import dry_run
from onnxfix.sizing.formulas import substitute
from onnxfix.sizing.request import BATCH
from onnxfix.sizing.shape_inputs import size_sources
from onnxfix.sizing.solution import solve

from .._folding import refresh
from . import indexing, reshaping
from .labels import follow_labels
from .tracker import Place, Tracker

__all__ = ["Freeing", "require_opset"]

_FOLLOWERS = indexing.FOLLOWERS | reshaping.FOLLOWERS
_SOME_SIZES = (96, 160, 224, 352)
_FIRST_OPSET_WITH_RANGE = 11


def require_opset(model: ir.Model) -> None:
    if opset_of(model) < _FIRST_OPSET_WITH_RANGE:
        raise NeedsOpset(_FIRST_OPSET_WITH_RANGE, "Freeing the batch")


class Freeing:
    """Making one declines or plans, and changes nothing. `size` is the batch as exported.

    With `only_declared`, inputs with a static first axis stay as they are.
    """

    def __init__(self, model: ir.Model, size: int, only_declared: bool = False) -> None:
        self._model, self._size = model, size
        solution = solve(model)
        batch = {name: size for name in solution.batch_axes if name in solution.free}
        shapes = {
            value.name or "": [substitute(s, batch) for s in solution.shapes[value.name or ""]]
            for value in solution.inputs
            if value.shape is not None
        }
        others = (name for name in solution.free if name not in batch)
        wanted = {name: _SOME_SIZES[n % len(_SOME_SIZES)] for n, name in enumerate(others)}
        self._inputs = [
            value
            for value in solution.inputs
            if shapes.get(value.name or "", [])[:1] == [size] and _may_hold_items(value, model)
            if not only_declared or (dims(value) or ())[0] is None
        ]
        if not self._inputs or not size:
            raise Declined(f"no input holds {size} item(s) on its first axis")
        run = dry_run(model, shapes, solution.space.near(wanted | batch))
        self._tracker = Tracker(model, run, size)
        self._tracker.places = dict.fromkeys(self._inputs, Place(0))
        for node in model.graph:
            self._follow(node)
        self._axes = [self._output_axis(value) for value in model.graph.outputs]
        if all(axis is None for axis in self._axes):
            raise Declined("no output depends on the items of the batch")

    @property
    def suits_declared_outputs(self) -> bool:
        """Whether each output gets the batch, alone, on an axis that is declared dynamic."""
        for value, axis in zip(self._model.graph.outputs, self._axes, strict=True):
            _, declared = value.meta.get(DECLARED, (None, None))
            if axis is not None and self._tracker.item_size(value) != 1:
                return False
            if axis is not None and declared is not None and isinstance(declared[axis], int):
                return False
        return True

    def apply(self) -> None:
        model, tracker = self._model, self._tracker
        require_opset(model)
        taken = (dimension_name(dim) for v in runtime_inputs(model) for dim in (v.shape or ())[1:])
        own = (dimension_name(value.shape[0]) for value in self._inputs if value.shape)
        name = next(filter(None, own), None) or Namer(taken).fresh(BATCH)
        self._declare(name)
        op = Builder(model, model.graph[0])
        tracker.count = op.Shape(op(self._inputs[0])).slice(0, 0, 1).value
        op.insert_before(model.graph[0])
        tracker.edit()
        remove_if_dead(unused_values(model.graph))
        for value in all_values(model.graph):
            forget_constant(value)
        record = recorded_reshaping(model)
        record.batch = FreedBatch(self._size, [v.name or "" for v in self._inputs], self._axes)
        record_reshaping(model, record)
        refresh(model)

    def _follow(self, node: ir.Node) -> None:
        places = self._tracker.places
        if any(value in places for reader in with_inner(node) for value in reader.inputs):
            _FOLLOWERS.get(operator(node), follow_labels)(self._tracker, node)

    def _output_axis(self, value: ir.Value) -> int | None:
        if (place := self._tracker.places.get(value)) is None:
            return None
        if place.outer != 1:
            raise DeclinedAt(value.producer(), f"it would interleave the items in {value.name!r}")
        return place.axis

    def _declare(self, name: str) -> None:
        """Shapes that held the old batch must not be taken for constants while editing."""
        for value, place in self._tracker.places.items():
            assert value is not None
            shape: list[Any] = list(value.shape or [None] * len(self._tracker.sizes(value)))
            kind, declared = value.meta.pop(DECLARED, (value.type, None))
            per_item = self._tracker.item_size(value)
            if value.is_graph_output():
                said = list(declared or ())
                stated: list[Any] = said if len(said) == len(shape) else list(dims(value) or shape)
                is_static = isinstance(per_item, int)
                stated[place.axis] = (
                    name if per_item == 1 else f"{per_item}*{name}" if is_static else None
                )
                value.meta[DECLARED] = kind, ir.Shape(stated)
            shape[place.axis] = name if value in self._inputs else None
            value.shape = ir.Shape(shape)


def _may_hold_items(value: ir.Value, model: ir.Model) -> bool:
    """A vector that sizes are computed from is one setting for the whole batch."""
    return len(dims(value) or ()) > 1 or value not in size_sources(model)
