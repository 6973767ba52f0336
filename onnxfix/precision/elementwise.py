"""Carries bounds through operators that move elements or work on one at a time."""

import functools
import math
from collections.abc import Callable
from dataclasses import replace

import numpy as np
import onnx_ir as ir

from onnxfix.graph import Array, attribute, dims, named_input, producer, scalar
from onnxfix.graph.analysis.squares import base_of_square
from onnxfix.graph.traits import ROUNDINGS
from onnxfix.precision.interval import Ball, Interval, assumed, bounded, proved_if, trusted
from onnxfix.precision.operators import RESHAPES, reduced_sizes

ZERO = bounded(0, 0, 0)
_SATURATING = {"Sigmoid": (0, 1), "HardSigmoid": (0, 1), "Atan": (-math.pi / 2, math.pi / 2)}
_SATURATING |= dict.fromkeys(("Cos", "Erf", "Sign", "Sin", "Softsign", "Tanh"), (-1, 1))
# These lie between a floor and max(x, 0) plus a constant.
_RECTIFIERS = {
    "Gelu": (-0.171, 0),
    "HardSwish": (-0.375, 0),
    "Mish": (-0.31, 0),
    "Relu": (0, 0),
    "Softplus": (0, math.log(2)),
}
_INCREASING: dict[str, Callable[[Array], Array]] = {
    "Ceil": np.ceil,
    "Floor": np.floor,
    "Round": np.round,
    "Sqrt": lambda x: np.sqrt(np.maximum(x, 0)),
}
_LARGEST_LOG = 104  # of the smallest float32
_CUBIC_OVERSHOOT = 3
_NEVER_NEGATIVE = ("Abs", "Exp", "Relu", "Softplus", "Sqrt")


def elementwise(node: ir.Node, inputs: list[Interval]) -> Interval | None:
    """None for an operator that is not of this kind."""
    name, x = node.op_type, inputs[0]
    if name in _SATURATING:
        return bounded(*_SATURATING[name], 0.5 if "Sigmoid" in name else min(x.typical, 0.8))
    if name in _RECTIFIERS:
        floor, excess = _RECTIFIERS[name]
        return bounded(floor, np.maximum(x.high, 0) + excess, x.typical * 0.7 + excess, x)
    if name in _INCREASING:
        function = _INCREASING[name]
        return bounded(function(x.low), function(x.high), float(function(np.array(x.typical))), x)
    match name:
        case "Add" | "Sum":
            return functools.reduce(add, inputs)
        case "Sub" if _is_rounding_of(*node.inputs):
            return bounded(-1, 1, 0.6)
        case "Sub":
            return add(x, negated(inputs[1]))
        case "Neg":
            return negated(x)
        case "Abs" | "ThresholdedRelu":
            return bounded(0 if name == "Abs" else -x.magnitude, x.magnitude, x.typical, x)
        case "Mul":
            return power(x, 2) if node.inputs[0] is node.inputs[1] else multiply(x, inputs[1])
        case "Div":
            return multiply(x, power(inputs[1], -1))
        case "Reciprocal":
            return power(x, -1)
        case "Pow":
            exponent = scalar(node.inputs[1])
            return None if exponent is None else power(x, exponent)
        case "Max" | "Min":
            return functools.reduce(maximum if name == "Max" else minimum, inputs)
        case "Clip":
            return _clipped(node, x)
        case "Exp":
            return bounded(np.exp(x.low), np.exp(x.high), math.exp(min(x.typical, 80)), x)
        case "Log":
            is_positive = (x.proved and np.all(x.low > 0)) or _is_kept_above_zero(node.inputs[0])
            return proved_if(is_positive, bounded(-_LARGEST_LOG, _LARGEST_LOG, 2))
        case "LeakyRelu" | "PRelu" | "Swish":
            slope = inputs[1].peak if name == "PRelu" else abs(attribute(node, "alpha", 1))
            reach = x.magnitude * max(slope, 1)
            return bounded(-reach, reach, x.typical * 0.7, *inputs)
        case "Celu" if attribute(node, "alpha") <= 0:
            return None  # it grows exponentially
        case "Celu" | "Elu" | "Selu":
            reach = (x.magnitude + abs(attribute(node, "alpha"))) * abs(attribute(node, "gamma", 1))
            return bounded(-reach, reach, x.typical * 0.8, x)
    return None


def moved(node: ir.Node, inputs: list[Interval]) -> Interval:
    """The result of a node that only picks, repeats or averages elements."""
    name, x = node.op_type, inputs[0]
    if name == "Where":
        return replace(union(inputs), simplex=_only_zeroes_weights(node, inputs))
    if name in ("Cast", "Dropout", "Identity"):
        training = named_input(node, "training_mode")
        return x if training is None or scalar(training) is False else assumed(x.typical)
    before, after = dims(node.inputs[0]), dims(node.outputs[0])
    if name in RESHAPES and before and after and before[-1] and before[-1] == after[-1]:
        return x.along_last_axis()
    parts = [item.flattened() for item in inputs]
    if attribute(node, "mode") == "cubic":
        parts = [_overshot(node, x)]
    if name in ("AveragePool", "Pad", "Resize", "Trilu"):
        fill = attribute(node, "extrapolation_value" if name == "Resize" else "value", 0)
        parts += [ZERO, bounded(fill, fill, 0)]
    if name.startswith(("Reduce", "Global")) and _may_reduce_nothing(node):
        is_mean = name in ("ReduceMean", "GlobalAveragePool")
        return union([*parts, ZERO]) if is_mean else proved_if(False, union(parts))
    # A dilated window may lie wholly in the padding.
    is_padded = any(attribute(node, "pads", [])) or "SAME" in attribute(node, "auto_pad", "")
    has_gaps = name == "MaxPool" and max(attribute(node, "dilations", [1])) > 1
    return proved_if(not (has_gaps and is_padded), union(parts))


def _is_rounding_of(*pair: ir.Value | None) -> bool:
    """Whether either is the other rounded, so that their difference is a fraction."""
    roundings = (producer(value, *ROUNDINGS) for value in pair)
    return any(node is not None and node.inputs[0] in pair for node in roundings)


def _only_zeroes_weights(where: ir.Node, inputs: list[Interval]) -> bool:
    """Exporters zero the rows that Softmax left as NaN. Broadcasting must not repeat a weight."""
    kept = [i for i, item in enumerate(inputs) if not (item.proved and item.peak == 0)]
    if len(kept) != 1 or not inputs[kept[0]].simplex:
        return False
    weights = where.inputs[1 + kept[0]]

    def fits(value: ir.Value | None) -> bool:
        test, shape = producer(value, "IsNaN"), dims(value)
        is_own = value is weights or (test is not None and test.inputs[0] is weights)
        return is_own or (shape is not None and shape[-1:] in ((), (1,)))

    return ((dims(weights) or (0,))[-1] or 0) > 1 or all(map(fits, where.inputs))


def _overshot(resize: ir.Node, x: Interval) -> Interval:
    """Along each axis, the magnitudes of the cubic weights sum to at most 1 - a / 2."""
    a, shape = attribute(resize, "cubic_coeff_a"), dims(resize.inputs[0])
    is_known = shape is not None and -1 <= a <= 0 and not attribute(resize, "antialias")
    reach = x.peak * ((1 - a / 2) ** len(shape or ()) if is_known else _CUBIC_OVERSHOOT)
    return proved_if(is_known, bounded(-reach, reach, x.typical, x))


def _may_reduce_nothing(node: ir.Node) -> bool:
    """The mean of no elements is 0 in onnxruntime, and their maximum is -inf."""
    sizes = reduced_sizes(node)
    return sizes is None or not all(sizes.values())


def _is_kept_above_zero(value: ir.Value | None) -> bool:
    """By a positive constant, whatever the range of the other operand."""
    if (node := producer(value, "Add", "Clip", "Max")) is None:
        return False
    numbers = [scalar(source) or 0 for source in node.inputs if source is not None]
    if node.op_type == "Clip":
        return named_input(node, "min") is not None and min(numbers[1:]) > 0
    signed = (not (producer(v, *_NEVER_NEGATIVE) or base_of_square(v)) for v in node.inputs)
    return max(numbers) > 0 and (node.op_type == "Max" or not all(signed))


def union(items: list[Interval]) -> Interval:
    low = functools.reduce(np.minimum, (item.low for item in items))
    high = functools.reduce(np.maximum, (item.high for item in items))
    return bounded(low, high, max(item.typical for item in items), *items)


def negated(x: Interval) -> Interval:
    return replace(x, low=-x.high, high=-x.low, ball=None, simplex=False)


def add(a: Interval, b: Interval) -> Interval:
    total = bounded(a.low + b.low, a.high + b.high, math.hypot(a.typical, b.typical), a, b)
    for x, other in ((a, b), (b, a)):
        if x.ball is not None and (shift := _channel_constant(other, x.ball)) is not None:
            return replace(total, ball=Ball(x.ball.gain, x.ball.offset + shift))
    return total


def multiply(a: Interval, b: Interval) -> Interval:
    # A bound of zero wins against one of infinity: the infinity itself is never reached.
    corners = [x * y for x in (a.low, a.high) for y in (b.low, b.high)]
    corners = [np.where(np.isnan(corner), 0, corner) for corner in corners]
    low, high = (functools.reduce(pick, corners) for pick in (np.minimum, np.maximum))
    product = bounded(low, high, a.typical * b.typical, a, b)
    for x, other in ((a, b), (b, a)):
        if x.ball is not None and (gain := _channel_constant(other, x.ball)) is not None:
            return replace(product, ball=Ball(x.ball.gain * gain, x.ball.offset * gain))
    is_gain = any(item.proved and (item.peak <= 2 or _is_constant(item)) for item in (a, b))
    return product if is_gain or product.mask else trusted(product)


def power(x: Interval, exponent: float) -> Interval:
    typical = float(np.power(x.typical, exponent, dtype=float))
    if exponent < 0:
        if not np.all((x.low > 0) | (x.high < 0)):
            return assumed(typical if math.isfinite(typical) else 1)
        ends = np.power(x.low, exponent), np.power(x.high, exponent)
        return replace(bounded(np.minimum(*ends), np.maximum(*ends), typical, x), mask=False)
    reach = x.magnitude**exponent
    low = -reach if exponent % 2 == 1 else np.maximum(x.low, 0) ** exponent
    found = bounded(low, reach, typical * max(exponent, 1), x)
    return found if found.proved or exponent <= 1 else _with_power_headroom(found, x, exponent)


def maximum(a: Interval, b: Interval) -> Interval:
    low, high = np.maximum(a.low, b.low), np.maximum(a.high, b.high)
    return bounded(low, high, _typical_of_choice(a, b), a, b)


def minimum(a: Interval, b: Interval) -> Interval:
    return negated(maximum(negated(a), negated(b)))


def _typical_of_choice(a: Interval, b: Interval) -> float:
    varying = [item.typical for item in (a, b) if not _is_constant(item)]
    return max(varying or [a.typical, b.typical])


def _with_power_headroom(found: Interval, x: Interval, exponent: float) -> Interval:
    """Peaks of 16 times the typical size are common, and a power magnifies them."""
    reach = max(trusted(found).peak, float(np.power(16 * x.typical, exponent, dtype=float)))
    return replace(found, low=np.maximum(found.low, -reach), high=np.minimum(found.high, reach))


def _clipped(node: ir.Node, x: Interval) -> Interval | None:
    ends = []
    for name, default in (("min", -math.inf), ("max", math.inf)):
        value = named_input(node, name)
        ends.append(attribute(node, name, default) if value is None else scalar(value))
    if None in ends:
        return None
    if max(map(abs, ends)) < 1e4 and not x.proved:
        return bounded(min(ends), ends[1], x.typical * 0.7)
    low, high = (np.minimum(np.maximum(bound, ends[0]), ends[1]) for bound in (x.low, x.high))
    return bounded(low, high, x.typical, x)


def _is_constant(x: Interval) -> bool:
    return x.proved and np.array_equal(x.low, x.high)


def _channel_constant(x: Interval, ball: Ball) -> Array | None:
    """The constant as a vector, if it varies along the ball's axis alone."""
    if not _is_constant(x) or x.low.shape[-1:] not in ((), (x.low.size,)):
        return None
    return x.low.ravel() if x.low.size in (1, ball.gain.size) else None
