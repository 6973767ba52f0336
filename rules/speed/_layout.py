"""Groups of nodes that can run in another order of axes, and moving them there."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from onnxfix.errors import Declined
from onnxfix.graph import (
    Builder,
    Expr,
    attribute,
    constant,
    dims,
    is_constant,
    named_input,
    operator,
    parameter,
    producer,
)
from onnxfix.graph.editing.edit import remove_if_dead
from onnxfix.graph.traits import ELEMENTWISE, REDUCTIONS
from onnxfix.graph.walks import reach

Order = tuple[int, ...]
_BROADCASTING = ELEMENTWISE | {"Clip", "Identity", "PRelu"}


class Region:
    """The nodes that are connected to a Transpose's result, and take any layout."""

    def __init__(self, start: ir.Node, places: dict[ir.Node, int]) -> None:
        self.start, self.order = start, _order_of(start)
        self.inverse = tuple(np.argsort(self.order).tolist())
        self.values = dict.fromkeys(reach(start.outputs, self._neighbours))
        makers = {node for v in self.values if (node := v.producer()) and self._is_free(node)}
        self.nodes = sorted(makers, key=lambda node: places.get(node, 0))

    @property
    def follows_convolution(self) -> bool:
        entries = filter(None, map(self._enters, self.values))
        return any(producer(entry.inputs[0], "Conv", "ConvTranspose") for entry in entries)

    @property
    def pays(self) -> bool:
        """Some Transposes go, and fewer come."""
        inside, saved = set(self.nodes), 0
        for value in self.values:
            readers = [node for node in value.consumers() if node not in inside]
            exits = [node for node in readers if self._leaves(node)]
            is_needed = value.is_graph_output() or len(exits) < len(readers)
            if value.producer() in inside:
                saved += len(exits) - is_needed
            elif self._enters(value):
                saved += len(exits) + (not is_needed)
            else:
                saved -= 1
        return saved > 0

    def move(self, model: ir.Model) -> None:
        moved: dict[ir.Value, ir.Value] = {}

        def outer(op: Builder, value: ir.Value) -> Expr:
            if value in moved:
                return op(moved[value])
            if node := self._enters(value):
                return op(node.inputs[0])
            if (array := constant(value)) is not None and array.size == 1:
                return op(value)
            x = op(value) if array is None else op.constant(array)
            x = x.unsqueeze(*range(len(self.order) - x.rank)).transpose(self.inverse)
            if array is not None:
                return op.constant(x.numpy())
            moved[value] = x.value
            return x

        exits = [node for v in self.values for node in v.consumers() if self._leaves(node)]
        for node in self.nodes:
            op = Builder(model, node)
            inputs = [outer(op, value) for value in _data(node)]
            results = self._again(op, node, inputs)
            back = [result.transpose(self.order) for result in results]
            op.replace(dict(zip(node.outputs, back, strict=True)))
        for node in exits:
            if node.graph is not None and (entry := self._enters(node.inputs[0])):
                op = Builder(model, node)
                op.replace({node.outputs[0]: op(entry.inputs[0])})
        remove_if_dead(moved.values())

    def _again(self, op: Builder, node: ir.Node, inputs: list[Expr]) -> list[Expr]:
        changes: dict[str, Any] = {}
        if node.op_type in ("Concat", "Split"):
            changes["axis"] = self.order[attribute(node, "axis")]
        elif node.op_type in REDUCTIONS:
            axes = [self.order[axis] for axis in parameter(node, "axes")]
            return op.call(node.op_type, *inputs, axes=axes, keepdims=1)
        elif node.op_type == "Pad":
            pads = np.reshape(parameter(node, "pads"), (2, -1))[:, self.inverse].ravel().tolist()
            fill, mode = named_input(node, 2) or attribute(node, "value"), attribute(node, "mode")
            return op.call("Pad", *inputs, pads=pads, constant_value=fill, mode=mode)
        return op.again(*inputs, node=node, **changes)

    def _neighbours(self, value: ir.Value) -> Iterator[ir.Value]:
        for node in (value.producer(), *(n for n in value.consumers() if value in _data(n))):
            if node is not None and self._is_free(node):
                yield from (v for v in (*_data(node), *node.outputs) if not is_constant(v))

    def _enters(self, value: ir.Value | None) -> ir.Node | None:
        node = producer(value, "Transpose")
        return node if node and _order_of(node) == self.order else None

    def _leaves(self, node: ir.Node) -> bool:
        """An order can be its own inverse, and such a Transpose may lead back in."""
        is_inverse = operator(node) == "Transpose" and _order_of(node) == self.inverse
        return is_inverse and node.outputs[0] not in self.values

    def _is_free(self, node: ir.Node) -> bool:
        rank = len(self.order)
        if node.graph is not self.start.graph or not _takes_any_layout(node):
            return False
        if is_constant(node.outputs[0]) or len(dims(node.outputs[0]) or ()) != rank:
            return False
        return all(constant(v) is not None or len(dims(v) or ()) == rank for v in _data(node))


def regions(nodes: Sequence[ir.Node]) -> Iterator[Region]:
    """Each is found only when it is asked for, so the one before may have been moved."""
    places = {node: place for place, node in enumerate(nodes)}
    seen: set[tuple[ir.Value, Order]] = set()
    for node in nodes:
        if node.graph is None or operator(node) != "Transpose" or is_constant(node.outputs[0]):
            continue
        if (order := _order_of(node)) and (node.outputs[0], order) not in seen:
            region = Region(node, places)
            seen.update((value, order) for value in region.values)
            if all(member in places for member in region.nodes):
                yield region


def _order_of(transpose: ir.Node) -> Order:
    rank = len(dims(transpose.inputs[0]) or ())
    return tuple(attribute(transpose, "perm") or reversed(range(rank)))


def _data(node: ir.Node) -> list[ir.Value]:
    """The inputs that are laid out like the result."""
    has_many = node.op_type in (*_BROADCASTING, "Concat") and node.op_type != "Clip"
    return [value for value in node.inputs[: None if has_many else 1] if value is not None]


def _takes_any_layout(node: ir.Node) -> bool:
    try:
        if operator(node) in REDUCTIONS:
            return bool(attribute(node, "keepdims") and parameter(node, "axes"))
        if operator(node) == "Pad":
            return named_input(node, 3) is None and parameter(node, "pads") is not None
    except Declined:
        return False
    return operator(node) in (*_BROADCASTING, "Concat", "Split")
