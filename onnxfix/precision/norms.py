"""The bounds that normalisation gives, whatever goes in."""

import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import onnx_ir as ir

from onnxfix.graph import attribute, dims, operator, producer, scalar, walk
from onnxfix.graph.analysis.squares import (
    SQUARE_REDUCTIONS,
    base_of_square,
    is_root,
    square_to_root,
    squared_operand,
    without_casts,
)
from onnxfix.graph.walks import reach
from onnxfix.precision.elementwise import add, multiply, power
from onnxfix.precision.interval import Ball, Interval, assumed, bounded
from onnxfix.precision.operators import reduced_sizes

_SQUARES_BEFORE = {"ReduceMean": 1, "ReduceSum": 1, "ReduceL2": 0, "ReduceSumSquare": 0}
"""The plain reductions, and how many nodes it takes to square their operand."""


def fused_norm(node: ir.Node, inputs: list[Interval]) -> Interval:
    shape = dims(node.inputs[0])
    if node.op_type in ("LayerNormalization", "RMSNormalization"):
        axis, scale = attribute(node, "axis"), dims(node.inputs[1])
        sizes = shape[axis:] if shape else (None,) * max(-axis, 1)
        if None in sizes and (shape or axis < 0) and scale and len(scale) == len(sizes):
            sizes = tuple(a or (b if b != 1 else None) for a, b in zip(sizes, scale, strict=True))
        factors = inputs[1:]
    else:
        first = 2 if node.op_type == "InstanceNormalization" else 1
        sizes, factors = shape[first:] if shape else (None,), [x.flattened() for x in inputs[1:]]
    unit = _unit(sizes, mean=True, last=factors[0] is inputs[1])
    scaled = multiply(unit if attribute(node, "epsilon") >= 0 else assumed(1), factors[0])
    return add(scaled, factors[1]) if len(factors) > 1 else scaled


def batch_norm(node: ir.Node, inputs: list[Interval]) -> Interval:
    x, scale, bias, mean, variance = inputs
    epsilon = attribute(node, "epsilon")
    gain = multiply(scale, power(add(variance, bounded(epsilon, epsilon, epsilon)), -0.5))
    reach = gain.magnitude * (x.peak + mean.magnitude) + bias.magnitude
    # On the data that the statistics came from, the result has the size of the scale and bias.
    expected = math.hypot(scale.typical, bias.typical)
    typical = math.sqrt(expected * math.hypot(x.typical * float(gain.magnitude.mean()), expected))
    worst_case = bounded(-reach, reach, typical, x, gain, mean, bias).flattened()
    trains = attribute(node, "training_mode") or len(node.outputs) > 1
    return worst_case if worst_case.proved and not trains else assumed(typical)


def decomposed_norms(graph: ir.Graph) -> dict[ir.Node, Interval]:
    """The nodes that divide a tensor by the root of its own squares, and their results."""
    found = {}
    for reduction in (node for node in walk(graph) if node.op_type in SQUARE_REDUCTIONS):
        region, x = square_to_root(reduction), squared_operand(reduction)
        if x is None or not (
            is_root(region[-1]) or reduction.op_type == "ReduceL2" or _inverts(region)
        ):
            continue
        exact = _unit_of(reduction, region)
        for reader in _readers(region[-1].outputs[0], _inverts(region)):
            if operator(reader) == ("Mul" if _inverts(region) else "Div"):
                operands = reader.inputs if _inverts(region) else reader.inputs[:1]
                same = any(v is not None and without_casts(v) is without_casts(x) for v in operands)
                if same:
                    found[reader] = exact or assumed(1)
    return found


def _inverts(region: list[ir.Node]) -> bool:
    last = region[-1]
    if last.op_type == "Pow":
        return scalar(last.inputs[1]) == -0.5
    return len(region) > 1 and is_root(region[-2])


def _readers(root: ir.Value, is_inverse: bool) -> Iterator[ir.Node]:
    """Past what can only repeat the root, or make the quotient smaller."""

    def passes(node: ir.Node) -> bool:
        enlarges_divisor = not is_inverse and _only_enlarges(node)
        return enlarges_divisor or operator(node) == "Expand" or _keeps_digits(node)

    values = reach([root], lambda value: (n.outputs[0] for n in value.consumers() if passes(n)))
    return (node for value in values for node in value.consumers())


def _keeps_digits(node: ir.Node) -> bool:
    wide = (ir.DataType.FLOAT, ir.DataType.DOUBLE)
    return operator(node) == "Cast" and node.outputs[0].dtype in wide


def _only_enlarges(node: ir.Node) -> bool:
    if operator(node) == "Clip":
        return len(node.inputs) == 2 or (len(node.inputs) == 3 and node.inputs[2] is None)
    numbers = [number for value in node.inputs if (number := _guard(value)) is not None]
    return operator(node) in ("Add", "Max") and len(numbers) == 1 and numbers[0] >= 0


def _guard(value: ir.Value | None) -> float | None:
    """A constant, or the constant factor of a square, as scale-norm writes an epsilon."""
    product = producer(value, "Mul")
    is_scaled = product is not None and base_of_square(product.inputs[0]) is not None
    return scalar(product.inputs[1] if product and is_scaled else value)


def _unit_of(reduction: ir.Node, region: list[ir.Node]) -> Interval | None:
    sizes, rank = reduced_sizes(reduction), len(dims(reduction.inputs[0]) or ())
    if not sizes or not attribute(reduction, "keepdims") or not _is_plain(reduction, region):
        return None
    return _unit(tuple(sizes.values()), reduction.op_type == "ReduceMean", last=rank - 1 in sizes)


def _is_plain(reduction: ir.Node, region: list[ir.Node]) -> bool:
    """Whether it only squares, sums, adds an epsilon, takes the root and inverts, once each."""
    steps = [node for node in region if not (_keeps_digits(node) or _only_enlarges(node))]
    position = steps.index(reduction)
    if position != _SQUARES_BEFORE.get(operator(reduction)):
        return False
    match steps[position + 1 :]:
        case []:
            return reduction.op_type == "ReduceL2"
        case [root]:
            return is_root(root)
        case [root, inverse] if is_root(root) and not _inverts([root]):
            return inverse.op_type == "Reciprocal" or scalar(inverse.inputs[0]) == 1
    return False


def _unit(sizes: tuple[int | None, ...], mean: bool, last: bool) -> Interval:
    """A normalised tensor. `last` says that the last axis, and so each row, is one unit."""
    count = math.prod(size or 0 for size in sizes)
    if not count:
        return assumed(1) if mean else bounded(-1, 1, 0.1)
    radius = math.sqrt(count) if mean else 1.0
    unit = bounded(-radius, radius, radius / math.sqrt(count))
    if not last or len(sizes) != 1 or count == 1:  # broadcasting would lengthen a row of one
        return unit
    return replace(unit, ball=Ball(np.full(count, radius), np.zeros(count)))
