"""Finds reductions of squares (a variance, an RMS, an L2 norm), however they are spelled."""

import onnx_ir as ir

from onnxfix.graph.analysis.constants import is_constant, scalar
from onnxfix.graph.analysis.match import Op, match
from onnxfix.graph.labels import operator
from onnxfix.graph.schemas import attribute
from onnxfix.graph.traits import MEANS, VIEWS
from onnxfix.graph.values import producer
from onnxfix.graph.walks import end_of

_SUMS = MEANS | {"AveragePool", "ReduceSum"}
_SQUARING = ("ReduceSumSquare", "ReduceL2")
_P_NORMS = ("LpNormalization", "LpPool", "GlobalLpPool")
SQUARE_REDUCTIONS = (*_SUMS, *_SQUARING, *_P_NORMS, "MeanVarianceNormalization")

KEEPS_ALL = VIEWS | {"Cast", "Expand", "Transpose"}
"""No element is dropped, so a sum of squares is still one."""
_SCALING = ("Add", "Sub", "Mul", "Div", "Max", "Clip", "Relu", "Abs")
_MAX_STEPS = 12
_PEAK = Op("Clip", Op("ReduceMax", Op("Abs", "x")))
_PEAK_EXPONENT = Op("Round", Op("Mul", Op("Log", _PEAK), "factor"))
_SCALED_BY_PEAK = Op("Div", "x", Op("Pow", 2, _PEAK_EXPONENT))


def is_root(node: ir.Node) -> bool:
    """Whether a node takes a square root, or its inverse."""
    name = operator(node)
    return name == "Sqrt" or (name == "Pow" and scalar(node.inputs[1]) in (0.5, -0.5))


def without_casts(value: ir.Value, narrowing: bool = False) -> ir.Value:
    """The float tensor behind casts that lose nothing; with `narrowing`, behind any."""
    return end_of(value, _before_cast if narrowing else _before_lossless_cast) or value


def _before_cast(value: ir.Value) -> ir.Value | None:
    node = producer(value, "Cast", "Identity")
    source = node.inputs[0] if node is not None else None
    if source is None or source.dtype is None or value.dtype is None:
        return None
    return source if source.dtype.is_floating_point() else None


def _before_lossless_cast(value: ir.Value) -> ir.Value | None:
    source = _before_cast(value)
    if source is None or source.dtype is None or value.dtype is None:
        return None
    lossless = source.dtype == value.dtype or source.dtype.itemsize < value.dtype.itemsize
    return source if lossless else None


def base_of_square(value: ir.Value | None) -> ir.Value | None:
    """x, if `value` is x * x or x ** 2."""
    node = producer(value, "Mul", "Pow")
    if node is None or node.inputs[0] is None or node.inputs[1] is None:
        return None
    left, right = node.inputs[0], node.inputs[1]
    if node.op_type == "Pow":
        return left if scalar(right) == 2 else None
    return left if are_the_same(left, right) else None


def are_the_same(left: ir.Value, right: ir.Value) -> bool:
    """Whether two values are equal, as when the exporter wrote out one `x - mean` twice."""
    left, right = without_casts(left), without_casts(right)
    first, second = producer(left, "Sub"), producer(right, "Sub")
    if first is None or second is None:
        return left is right
    return first.inputs == second.inputs


def is_scaled_by_its_peak(value: ir.Value | None) -> bool:
    """Whether a tensor is divided by the power of two nearest to its largest magnitude."""
    return match(_SCALED_BY_PEAK, value) is not None


def is_peak_exponent(value: ir.Value | None) -> bool:
    return match(_PEAK_EXPONENT, value) is not None


def squared_operand(reduction: ir.Node) -> ir.Value | None:
    """The tensor whose squares a node sums or averages."""
    path = _path_from_square(reduction)
    if path is None:
        return None
    return reduction.inputs[0] if len(path) == 1 else base_of_square(path[0].outputs[0])


def square_to_root(reduction: ir.Node) -> list[ir.Node]:
    """The nodes, in order, from the square through the root. Empty if nothing is squared.

    The region ends at the reduction when no root follows, and takes in an inverse after the root.
    """
    region = _path_from_square(reduction)
    if region is None:
        return []
    if reduction.op_type in _SUMS or reduction.op_type == "ReduceSumSquare":
        region += _path_to_root(reduction)
    if is_root(region[-1]) and len(readers := region[-1].outputs[0].consumers()) == 1:
        reader = readers[0]
        inverts = operator(reader) == "Reciprocal" or (
            operator(reader) == "Div" and scalar(reader.inputs[0]) is not None
        )
        region += [reader] if inverts and reader.graph is reduction.graph else []
    return region


def _path_from_square(reduction: ir.Node) -> list[ir.Node] | None:
    if operator(reduction) not in _SUMS:
        squares = operator(reduction) in SQUARE_REDUCTIONS and attribute(reduction, "p", 2) >= 2
        return [reduction] if squares else None
    path = [reduction]
    value = reduction.inputs[0]
    for _ in range(_MAX_STEPS):
        node = producer(value, "Pow", "Add", "Mul", "Div", *KEEPS_ALL)
        if node is None:
            return None
        path.insert(0, node)
        if base_of_square(value) is not None:
            return path
        data = node.inputs[:1] if node.op_type in KEEPS_ALL else node.inputs
        varying = [source for source in data if not is_constant(source)]
        if node.op_type == "Mul" and len(varying) == 2:  # a weighted or masked variance
            varying = [source for source in varying if base_of_square(source) is not None]
        divides_by_it = node.op_type == "Div" and is_constant(node.inputs[0])
        if node.op_type == "Pow" or len(varying) != 1 or divides_by_it:
            return None
        value = varying[0]
    return None


def _path_to_root(reduction: ir.Node) -> list[ir.Node]:
    paths = [[reduction]]
    for _ in range(_MAX_STEPS):
        longer = [
            [*path, reader]
            for path in paths
            for reader, position in path[-1].outputs[0].uses()
            if reader.graph is reduction.graph
            and (position == 0 or operator(reader) in _SCALING)
            and (is_root(reader) or operator(reader) in (*KEEPS_ALL, *_SCALING, *_SUMS))
        ]
        if found := next((path for path in longer if is_root(path[-1])), None):
            return found[1:]
        paths = longer[:16]
    return []
