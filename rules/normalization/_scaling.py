"""Computes the root of a sum of squares in units of the row's largest element.

Each tensor from the square onwards is held as `part * unit ** degree`. The unit is a power of two,
so in FP32 every part has the digits of the tensor that it stands for.
"""

import math
from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from onnxfix.graph import HALVES, Builder, Expr, attribute, constant, dims, parameter, scalar
from onnxfix.graph.analysis.squares import (
    KEEPS_ALL,
    are_the_same,
    base_of_square,
    is_root,
    square_to_root,
    squared_operand,
)
from onnxfix.graph.traits import MEANS
from onnxfix.rewrite import Declined

from .._lib import FLOAT
from .._lib.shapes import same_shape

SUMS = ("ReduceSum", "ReduceSumSquare", "ReduceL2", "GlobalLpPool")
SUMS_AND_MEANS = MEANS.union(SUMS)
_ROOTED = ("ReduceL2", "GlobalLpPool")
_GUARDS = ("Add", "Clip", "Max")

# The units are normal FP16 numbers.
_SMALLEST_UNIT, _LARGEST_UNIT = 2.0**-14, 2.0**15
_SMALLEST_FP16 = 2.0**-24
# A square is at most 4, so only a longer sum needs its terms made smaller.
_LONGEST_PLAIN_SUM = 2**13
_DAMPING = 2.0**-8


def has_root(region: Sequence[ir.Node]) -> bool:
    return any(is_root(node) or node.op_type in _ROOTED for node in region)


def rescaled(reduction: ir.Node, op: Builder) -> dict[ir.Value, Expr]:
    """New values for the root, and for the nodes that divide the squared tensor by it."""
    base, region = squared_operand(reduction), square_to_root(reduction)
    assert base is not None
    chain = [*region, *_guards_after(region[-1])]
    before, after = chain[1 : chain.index(reduction)], chain[chain.index(reduction) + 1 :]
    x = op(base)
    while before and before[0].op_type in KEEPS_ALL:
        x = op.again(x, node=before.pop(0))[0]
    if any(node.op_type in KEEPS_ALL or _rank(node) != len(dims(x.value) or ()) for node in before):
        raise Declined("the squares change shape after arithmetic on them")
    scaled = _Scaled(x, reduction, _least_unit(chain))
    previous = dict(zip(chain[1:], (node.outputs[0] for node in chain), strict=False))
    for node in before:
        scaled.follow(node, previous[node])
    scaled.reduce(reduction)
    for node in after:
        scaled.follow(node, previous[node])
    end = chain[-1].outputs[0]
    return {end: scaled.whole(), **scaled.applied(end, base)}


class _Scaled:
    def __init__(self, x: Expr, reduction: ir.Node, least_unit: float) -> None:
        self.op = op = x.op
        self.least_unit, axes = least_unit, _axes(reduction)
        peak = op.Clip(op.ReduceMax(abs(x), axes=axes), least_unit, _LARGEST_UNIT)
        self.unit = op.Pow(op.constant(2, FLOAT), op.Round(op.Log(peak) * math.log2(math.e)))
        small = x / self.unit
        self.quotients = {(x.value, self.unit.value): small}
        is_long = reduction.op_type in SUMS and _length(x, axes) > _LONGEST_PLAIN_SUM
        self.damping = _DAMPING if is_long else 1.0
        self.part, self.degree = self.damped(small * small), 2

    def follow(self, node: ir.Node, value: ir.Value) -> None:
        """Apply `node` to the scaled tensor that stands for `value`."""
        op = self.op
        if node.op_type in SUMS_AND_MEANS:
            common = op.ReduceMax(self.spread_unit(), axes=_axes(node))
            ratio = self.unit / common
            self.part, self.unit = self.part * ratio * ratio, common
            self.reduce(node)
        elif is_root(node):
            self.take_root(op.again(self.part, node=node)[0], scalar(node.inputs[-1]) == -0.5)
        elif node.op_type in KEEPS_ALL and node.op_type not in ("Cast", "Expand", "Identity"):
            self.unit = op.again(self.spread_unit(), node=node)[0]
            self.part = op.again(self.part, node=node)[0]
        elif node.op_type in ("Add", "Sub", "Max", "Clip"):
            self.offset(node, value)
        else:
            inverts = node.op_type == "Reciprocal" or (
                node.op_type == "Div" and node.inputs[1] is value
            )
            if node.inputs.count(value) > 1 or (inverts and self.degree == 2):
                raise Declined(f"its {node.op_type} is not linear in the squares")
            operands = (self.part if v is value else v for v in node.inputs)
            self.part = op.again(*operands, node=node)[0]
            self.degree *= -1 if inverts else 1

    def reduce(self, node: ir.Node) -> None:
        op, axes, keeps = self.op, _axes(node), attribute(node, "keepdims", 1)
        if node.op_type in SUMS:
            self.part = op.ReduceSum(self.part, axes=axes, keepdims=keeps)
        else:
            self.part = op.again(self.part, node=node)[0]
        if not keeps:
            self.unit = self.unit.squeeze(*axes) if axes else self.unit.reshape()
        if node.op_type in _ROOTED:
            self.take_root(op.Sqrt(self.part), inverted=False)

    def take_root(self, root: Expr, inverted: bool) -> None:
        self.degree = -1 if inverted else 1
        self.part = root if self.damping == 1 else root * self.damping ** (-self.degree / 2)
        self.damping = 1.0

    def offset(self, node: ir.Node, value: ir.Value) -> None:
        """An epsilon, a lower bound or a squared mean has to be in the same units."""
        op = self.op
        if node.op_type == "Clip":
            if not _only_bounds_below(node):
                raise Declined("its Clip has an upper bound")
            self.part = op.Max(self.part, self.in_units(np.float32(parameter(node, "min"))))
        else:
            operands = (self.part if v is value else self.term(v) for v in node.inputs)
            self.part = op.again(*operands, node=node)[0]
        guard = _guard(node)
        if node.op_type != "Sub" and 0 < guard / self.least_unit**self.degree < _SMALLEST_FP16:
            # FP16 loses this guard, and would divide a row of zeros by zero.
            self.part += 1 - abs(op.Sign(self.part))

    def term(self, value: ir.Value | None) -> Expr:
        if (array := constant(value)) is not None:
            return self.in_units(array)
        if (base := base_of_square(value)) is None:
            raise Declined("a run-time value is added to the squares")
        small = self.op(base) / self.unit
        return self.damped(small * small)

    def in_units(self, number: np.ndarray | np.float32) -> Expr:
        """Scales in two steps, because FP16 holds neither an epsilon nor the unit's square."""
        if not number.any():
            return self.op.constant(number)
        ratio = self.op.constant(self.least_unit, FLOAT) / self.unit
        factor = number * (self.damping / self.least_unit**self.degree)
        return (ratio * ratio if self.degree == 2 else ratio) * factor

    def damped(self, square: Expr) -> Expr:
        return square if self.damping == 1 else square * self.damping

    def spread_unit(self) -> Expr:
        """The unit in the part's shape, which an operand may have broadcast."""
        if same_shape(self.part.value, self.unit.value):
            return self.unit
        return self.op.Expand(self.unit, self.op.Shape(self.part))

    def whole(self) -> Expr:
        return self.part * self.unit if self.degree == 1 else self.part / self.unit

    def applied(self, root: ir.Value, base: ir.Value) -> dict[ir.Value, Expr]:
        """`base` divided by its root. The unit cancels, so the root need not fit FP16."""
        results = {}
        casts = (node.outputs[0] for node in root.consumers() if node.op_type == "Cast")
        for reader, position in (use for value in (root, *casts) for use in value.uses()):
            kind = ("Div", 1) if self.degree == 1 else ("Mul", position)
            if (reader.op_type, position) != kind or reader.graph is not root.graph:
                continue
            x = self.op(reader.inputs[1 - position])
            if are_the_same(x.value, base) and x.dtype in (FLOAT, *HALVES):
                small = self.quotients.get((base, self.unit.value))
                small = x.cast(FLOAT) / self.unit if small is None else small
                (result,) = self.op.call(reader.op_type, small, self.part)
                results[reader.outputs[0]] = result.cast(x.dtype)
        return results


def _guards_after(root: ir.Node) -> list[ir.Node]:
    """What keeps a root away from zero and repeats it, as `F.normalize` does."""
    found, value = [], root.outputs[0]
    is_inverse = root.op_type in ("Div", "Reciprocal") or scalar(root.inputs[-1]) == -0.5
    while not is_inverse and len(value.uses()) == 1 and not value.is_graph_output():
        ((node, position),) = value.uses()
        guards = node.op_type in _GUARDS and _guard(node) > 0
        guards &= node.op_type != "Clip" or (position == 0 and _only_bounds_below(node))
        if node.graph is not root.graph or not (guards or node.op_type in ("Expand", "Unsqueeze")):
            break
        found.append(node)
        value = node.outputs[0]
    return found


def _guard(node: ir.Node) -> float:
    """The largest constant that a node adds or compares with; 0 if it has none, or more."""
    if node.op_type == "Clip":
        low = scalar(node.inputs[1]) if len(node.inputs) > 1 else attribute(node, "min")
        return max(low or 0, 0)
    arrays = [constant(value) for value in node.inputs]
    known = [array for array in arrays if array is not None]
    return float(np.abs(known[0]).max(initial=0)) if len(known) == len(arrays) - 1 == 1 else 0


def _only_bounds_below(clip: ir.Node) -> bool:
    try:
        return parameter(clip, "min") is not None and parameter(clip, "max", math.inf) > 3.4e38
    except Declined:
        return False


def _least_unit(chain: Sequence[ir.Node]) -> float:
    """The smallest unit to allow: every epsilon, divided by it, is at most 1."""
    least, degree = _SMALLEST_UNIT, 2
    for node in chain:
        if node.op_type in (*_GUARDS, "Sub"):
            least = max(least, _guard(node) ** (1 / degree))
        degree = 1 if has_root([node]) else degree
    return 2.0 ** math.ceil(math.log2(min(least, _LARGEST_UNIT)))


def _axes(reduction: ir.Node) -> list[int] | None:
    """The axes that a node reduces. None stands for all."""
    if reduction.op_type.startswith("Global"):
        if not _rank(reduction):
            raise Declined("its rank is unknown")
        return list(range(2, _rank(reduction)))
    axes = parameter(reduction, "axes")
    if not axes and attribute(reduction, "noop_with_empty_axes"):
        raise Declined("it reduces nothing")
    return axes or None


def _length(x: Expr, axes: list[int] | None) -> float:
    if (shape := dims(x.value)) is None:
        return math.inf
    sizes = shape if axes is None else (shape[axis] for axis in axes)
    return math.prod(math.inf if size is None else size for size in sizes)


def _rank(node: ir.Node) -> int:
    return len(dims(node.outputs[0]) or ())
