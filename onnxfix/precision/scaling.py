"""Keeps tensors that are too large for FP16 in FP16, divided by a power of two.

A tensor with shift k is stored as its value / 2**k, which is exact. Weights absorb a shift, sums
and ReLUs pass it on, and norms ignore it, so a whole residual stream can be shifted for nothing.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Collection
from dataclasses import dataclass

import onnx_ir as ir

from onnxfix.graph import dims, is_constant, operator, producer, stored
from onnxfix.graph.proto.weights import is_large
from onnxfix.graph.traits import LINEAR_LAYERS, NORMS
from onnxfix.precision.interval import ROOMY
from onnxfix.precision.masks import Use
from onnxfix.precision.operators import HOMOGENEOUS, data_inputs, float_outputs
from onnxfix.precision.ranges import Extent

SMALLEST_NORMAL = 2.0**-14
TOO_LARGE = "too large for FP16"
TOO_SMALL = "too small for FP16"
_WEIGHTED = LINEAR_LAYERS | {"Div", "Mul"}
_SCALES = ("Conv", "Mul")
# A stream's typical size is an estimate, and its quiet channels lie well below it.
_QUIETEST_SHIFTED = 16 * SMALLEST_NORMAL
_VANISHING = SMALLEST_NORMAL / 4
_MAX_SHIFT = 24


@dataclass(frozen=True)
class Shifts:
    """The powers of two by which one node's inputs and outputs are scaled."""

    inputs: dict[int, int]
    output: int = 0


class Scaling:
    def __init__(
        self,
        extent: Callable[[ir.Value], Extent],
        masks: Collection[Use],
        rigid: Collection[ir.Node],
    ) -> None:
        """The `rigid` nodes read and write their tensors as they are."""
        self._extent, self._masks, self._rigid = extent, masks, rigid
        self._shifts: dict[ir.Value, int] = {}

    def solve(self, nodes: list[ir.Node]) -> tuple[dict[ir.Node, Shifts], dict[ir.Node, str]]:
        """The shifts of those of `nodes` that can run in FP16, and why each other cannot."""
        refused = {node: why for node in nodes if (why := self._unshifted_misfit(node))}
        while True:
            narrow = [node for node in nodes if node not in refused]
            self._shifts = {}
            failed: dict[ir.Node, str] = {}
            for group in self._groups(narrow):
                failed |= self._settle(group)
            plans = {node: self._shifts_of(node) for node in narrow}
            failed = failed or {n: why for n, s in plans.items() if (why := self._misfit(n, s))}
            if not failed:
                return plans, refused
            refused |= failed

    def _operands(self, node: ir.Node) -> dict[int, ir.Value]:
        return {i: v for i, v in data_inputs(node).items() if (node, i) not in self._masks}

    def _weight(self, node: ir.Node) -> int | None:
        return None if node in self._rigid else _weight_position(node)

    def _carriers(self, node: ir.Node) -> list[int]:
        """The inputs that must have the same shift as the output."""
        operands = self._operands(node)
        if node in self._rigid:
            return []
        if len(operands) < len(data_inputs(node)) or any(map(_is_shared, operands.values())):
            return []
        if node.op_type in HOMOGENEOUS and not node.attributes.keys() & _FILL_ATTRIBUTES:
            return list(operands)
        if node.op_type == "Mul" and _weight_position(node) is None:  # a gate
            linear = [i for i, value in operands.items() if _is_linear(value)]
            return linear[-1:] or [max(operands, key=lambda i: self._extent(operands[i]).limit)]
        return []

    def _writes_shifted(self, node: ir.Node) -> bool:
        return self._weight(node) is not None or bool(self._carriers(node))

    def _unshifted_misfit(self, node: ir.Node) -> str | None:
        operands = self._operands(node)
        if self._weight(node) is not None:
            fixed = []
        elif carriers := self._carriers(node):
            fixed = [value for i, value in operands.items() if i not in carriers]
        else:
            fixed = [*list(operands.values())[node.op_type in NORMS :], *float_outputs(node)]
        if any(self._extent(value).limit > ROOMY for value in fixed):
            return TOO_LARGE
        varying = [v for v in (*operands.values(), *float_outputs(node)) if not is_constant(v)]
        return TOO_SMALL if any(map(self._vanishes, varying)) else None

    def _vanishes(self, value: ir.Value, factor: float = 1) -> bool:
        is_tiny = 0 < self._extent(value).typical * factor < _VANISHING
        return is_tiny and not self._is_swamped(value, factor)

    def _is_swamped(self, value: ir.Value, factor: float) -> bool:
        """A small share of a tensor that is only added to a far larger one, as by a layer scale.

        It loses less to underflow than the sum does to rounding. So do the constant factor, and
        the weights of a convolution that it was folded into.
        """
        if is_constant(value):
            return all(
                operator(node) in ("Identity", *_SCALES)
                and self._is_swamped(node.outputs[0], factor)
                for node in value.consumers()
            )
        scale = producer(value, *_SCALES)
        if scale is None or (weight := _weight_position(scale)) is None or value.is_graph_output():
            return False
        kernel = (dims(scale.inputs[1]) or ())[1:] if scale.op_type == "Conv" else ()
        terms = math.prod(size or math.inf for size in kernel)
        operand = self._extent(data_inputs(scale)[1 - weight]).typical * math.sqrt(terms)
        least = _QUIETEST_SHIFTED * max(operand, 1)
        return all(
            operator(add) == "Add"
            and not any(map(is_constant, add.inputs))
            and self._extent(add.outputs[0]).typical * min(factor, 1) > least
            for add in value.consumers()
        )

    def _groups(self, nodes: list[ir.Node]) -> list[list[ir.Node]]:
        """Nodes whose outputs must all have one shift."""
        leader = {node: node for node in nodes if self._writes_shifted(node)}

        def find(node: ir.Node) -> ir.Node:
            while leader[node] is not node:
                leader[node] = node = leader[leader[node]]
            return node

        for node in leader:
            for position in self._carriers(node):
                if (source := data_inputs(node)[position].producer()) in leader:
                    leader[find(node)] = find(source)
        groups = defaultdict(list)
        for node in leader:
            groups[find(node)].append(node)
        return list(groups.values())

    def _settle(self, group: list[ir.Node]) -> dict[ir.Node, str]:
        """Give the group the shift that proves it safe, or else the least that will do."""
        touched = {
            node: [*float_outputs(node), *(data_inputs(node)[i] for i in self._carriers(node))]
            for node in group
        }
        extents = [self._extent(value) for values in touched.values() for value in values]
        outputs = [value for node in group for value in float_outputs(node)]
        quietest = min(filter(None, (self._extent(v).typical for v in outputs)), default=1)
        room = min(math.log2(min(quietest, ROOMY) / _QUIETEST_SHIFTED), _MAX_SHIFT)
        needed = max(_shift_for(extent.limit) for extent in extents)
        proving = max((_shift_for(e.bound) for e in extents if e.bound < math.inf), default=0)
        if 0 < needed > room:
            too_large = (n for n, values in touched.items() if not all(map(self._fits, values)))
            passing_on = [node for node in too_large if self._carriers(node)]
            return dict.fromkeys(passing_on or group, TOO_LARGE)
        shift = proving if needed < proving <= room - 2 else needed
        self._shifts |= dict.fromkeys(outputs, int(shift))
        return {}

    def _fits(self, value: ir.Value) -> bool:
        return self._extent(value).limit <= ROOMY

    def _shift_of(self, value: ir.Value) -> int:
        if value in self._shifts:
            return self._shifts[value]
        return int(min(_shift_for(self._extent(value).limit), _MAX_SHIFT))

    def _shifts_of(self, node: ir.Node) -> Shifts:
        operands = data_inputs(node)
        shifts = dict.fromkeys(operands, 0)
        output = next((self._shifts.get(value, 0) for value in float_outputs(node)), 0)
        if node.op_type in NORMS:
            shifts[0] = self._shift_of(operands[0])
        elif (weight := self._weight(node)) is not None:
            # What would push the weights into underflow is taken off the other operand instead.
            room = math.log2((self._extent(operands[weight]).typical or 1) / SMALLEST_NORMAL) - 2
            spare = output - int(min(max(room, 0), _MAX_SHIFT)) if node.op_type != "Div" else 0
            taken = max(self._shift_of(operands[1 - weight]), spare)
            absorbed = taken - output if node.op_type == "Div" else output - taken
            shifts = dict.fromkeys(operands, output) | {1 - weight: taken, weight: absorbed}
        else:
            shifts |= dict.fromkeys(self._carriers(node), output)
        return Shifts(shifts, output)

    def _misfit(self, node: ir.Node, shifts: Shifts) -> str | None:
        for position, value in self._operands(node).items():
            extent, factor = self._extent(value), 2.0 ** -shifts.inputs[position]
            if extent.limit * factor > ROOMY:
                return TOO_LARGE
            if self._vanishes(value, factor) and not _is_bias(node, position, value):
                return TOO_SMALL
        return None


_FILL_ATTRIBUTES = {"value", "extrapolation_value"}


def _shift_for(limit: float) -> float:
    return math.inf if limit == math.inf else max(math.ceil(math.log2(limit / ROOMY or 1)), 0)


def _weight_position(node: ir.Node) -> int | None:
    """The constant factor that can absorb a shift."""
    if node.op_type not in _WEIGHTED or not data_inputs(node).keys() >= {0, 1}:
        return None
    candidates = (1, 0) if node.op_type in ("MatMul", "Mul") else (1,)
    return next((i for i in candidates if is_constant(node.inputs[i])), None)


def _is_linear(value: ir.Value) -> bool:
    node = value.producer()
    if node is not None and node.op_type == "Add":
        return any(source is not None and _is_product(source) for source in node.inputs)
    return _is_product(value)


def _is_product(value: ir.Value) -> bool:
    node = value.producer()
    return node is not None and node.op_type in LINEAR_LAYERS and _weight_position(node) is not None


def _is_shared(value: ir.Value) -> bool:
    """Tied weights would have to be stored once for each shift."""
    tensor = stored(value)
    return (
        tensor is not None and tensor.size > 1 << 16 and is_large(tensor) and len(value.uses()) > 1
    )


def _is_bias(node: ir.Node, position: int, value: ir.Value) -> bool:
    """A vector that is added to larger numbers loses nothing by underflow. An epsilon does."""
    if not is_constant(value):
        return False
    if node.op_type in ("Add", "Sub"):
        tensor = stored(value)
        return tensor is not None and tensor.size > 1
    return (position == 2 and node.op_type not in ("Clip", "Where")) or (
        node.op_type == "BatchNormalization" and position == 3
    )
