"""The parts of a Loop, and how often it runs."""

from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from onnxfix.graph.analysis.constants import scalar
from onnxfix.graph.analysis.contents import Contents, contents, evaluate, is_concrete
from onnxfix.graph.dimensions import is_at_least, sizes_of
from onnxfix.graph.schemas import attribute, named_input
from onnxfix.graph.scopes import walk
from onnxfix.graph.traits import SIZE_INPUTS, SIZE_READERS
from onnxfix.graph.walks import behind

UNLIMITED_TRIPS = 2**31 - 1
"""Exporters write this, or more, for a loop that only its condition ends."""
_MAX_SIMULATED_STEPS = 50_000
_TRIPS = "trips"
# Axes and regions change a shape too. The depth of a OneHot has a limit of its own.
_SIZE_OPERANDS = SIZE_INPUTS | {"Resize": (1, 2, 3), "Slice": (1, 2, 3, 4), "OneHot": ()}


@dataclass(frozen=True)
class Carried:
    """One value that a Loop passes from each iteration to the next."""

    initial: ir.Value | None
    before: ir.Value
    after: ir.Value
    final: ir.Value | None


class Loop:
    def __init__(self, node: ir.Node) -> None:
        self.node = node
        self.body: ir.Graph = attribute(node, "body")
        self.limit, self.condition = named_input(node, 0), named_input(node, 1)
        finals = [*node.outputs, *[None] * len(self.body.outputs)]
        parts = zip(
            node.inputs[2:], self.body.inputs[2:], self.body.outputs[1:], finals, strict=False
        )
        self.carried = [Carried(*part) for part in parts]
        count = len(self.carried)
        self.scanned = list(zip(self.body.outputs[1 + count :], node.outputs[count:], strict=False))
        """Each scan output: one iteration's value, and all of them stacked."""

    @property
    def has_limit(self) -> bool:
        return self.limit is not None and (scalar(self.limit) or 0) < UNLIMITED_TRIPS

    @property
    def runs_to_limit(self) -> bool:
        """Whether the condition is always true. As in onnxruntime, an absent one starts true."""
        starts = self.condition is None or scalar(self.condition)
        again = origin_of(self.body.outputs[0])
        return bool(starts and (again is self.body.inputs[1] or scalar(again)))

    @property
    def changes_shape(self) -> bool:
        """Whether a carried tensor is known not to keep its shape."""
        tensors = (c for c in self.carried if isinstance(c.before.type, ir.TensorType))
        return any(_differ(c.initial, c.after) or _differ(c.before, c.after) for c in tensors)

    def varying_shapes(self) -> list[ir.Node]:
        """The nodes whose bounds or sizes are computed from values that each iteration changes."""
        varying: set[ir.Value | None] = set(self.body.inputs)
        found = []
        for node in walk(self.body):
            if node.op_type not in SIZE_READERS and varying.intersection(node.inputs):
                varying.update(node.outputs)
            sizes = (named_input(node, at) for at in _SIZE_OPERANDS.get(node.op_type, ()))
            if varying.intersection(sizes):
                found.append(node)
        return found

    def trips(self) -> int | None:
        """The number of iterations, when it follows from constants and counters."""
        limit = UNLIMITED_TRIPS if self.limit is None else scalar(self.limit)
        if limit is None:
            return None
        if self.runs_to_limit:
            return max(limit, 0) if self.has_limit else None
        if _TRIPS not in self.node.meta:
            self.node.meta[_TRIPS] = self._simulate(limit)
        return self.node.meta[_TRIPS]

    def reaches_limit(self) -> bool:
        """Whether the condition is known not to end the loop before its limit does."""
        return self.runs_to_limit or (
            self.trips() is not None and self.trips() == scalar(self.limit)
        )

    def _simulate(self, limit: int) -> int | None:
        steps = self._condition_nodes()
        first = np.array(True, object) if self.condition is None else contents(self.condition)
        state = [first, *(contents(carried.initial) for carried in self.carried)]
        for iteration in range(_MAX_SIMULATED_STEPS // (len(steps) + 1)):
            if (go := state[0]) is None or not is_concrete(go):
                return None
            if iteration >= limit or not go.item():
                return iteration
            known = dict(zip(self.body.inputs, [np.array(iteration, object), *state], strict=False))
            for step in steps:
                known[step.outputs[0]] = evaluate(step, [_read(v, known) for v in step.inputs])
            state = [_read(value, known) for value in self.body.outputs[: len(state)]]
        return None

    def _condition_nodes(self) -> list[ir.Node]:
        """The nodes of the body on which the condition depends, in any iteration."""
        previous = {carried.before: carried.after for carried in self.carried}
        pending, needed = [self.body.outputs[0]], set()
        while pending:
            value = pending.pop()
            if value in previous:
                pending.append(previous.pop(value))
            elif (node := value.producer()) and node.graph is self.body and node not in needed:
                needed.add(node)
                pending.extend(source for source in node.inputs if source is not None)
        return [node for node in self.body if node in needed and node.op_type != "Constant"]


def forget_trips(node: ir.Node) -> None:
    node.meta.pop(_TRIPS, None)


def origin_of(value: ir.Value) -> ir.Value:
    """The value behind any Identity nodes."""
    return behind(value, "Identity") or value


def _differ(first: ir.Value | None, second: ir.Value) -> bool:
    before, after = sizes_of(first), sizes_of(second)
    if before is None or after is None:
        return False
    return len(before) != len(after) or any(
        a != b
        and isinstance(a, int) == isinstance(b, int)
        and (is_at_least(a, b) or is_at_least(b, a))
        for a, b in zip(before, after, strict=True)
    )


def _read(value: ir.Value | None, known: dict[ir.Value, Contents | None]) -> Contents | None:
    return known[value] if value in known else contents(value)
