"""Clip, Mean, Mod, Pow, NaN and integer constants."""

from collections.abc import Iterable

import numpy as np
import onnx_ir as ir

from onnxfix.graph import HALVES, attribute, constant, is_constant, parameter, producer, subgraphs
from onnxfix.graph.analysis.bounds import EXACT_IN_FLOAT, magnitude
from onnxfix.graph.walks import search_back, sources_of
from onnxfix.targets.element_types import FLOATS, INTEGERS, T
from onnxfix.targets.limit import BUILDS, Limit

NAN_DROPPING = ("Clip", "Max", "Min", "Relu")

_INT32 = np.iinfo(np.int32)


def _types(node: ir.Node) -> list[ir.DataType | None]:
    return [value.dtype for value in node.inputs if value is not None]


def _has_crossed_bounds(node: ir.Node) -> bool:
    low, high = parameter(node, "min"), parameter(node, "max")
    return None not in (low, high) and _types(node)[0] not in INTEGERS and low > high


def _has_infinite_divisor(node: ir.Node) -> bool:
    divisor = constant(node.inputs[1]) if _types(node)[0] in FLOATS else None
    return divisor is not None and bool(np.isinf(divisor).any())


def _has_whole_result(node: ir.Node) -> bool:
    base, power = _types(node)
    if base in INTEGERS and power in INTEGERS:
        return True
    exponent = constant(node.inputs[1]) if base in INTEGERS and power in FLOATS else None
    return exponent is not None and bool((exponent == np.round(exponent)).all())


def _has_wide_constant(node: ir.Node) -> bool:
    operands = node.inputs[:1] if node.op_type == "Gather" else node.inputs
    arrays = (constant(value) for value in operands if value and value.dtype == T.INT64)
    return any(a is not None and ((a < _INT32.min) | (a > _INT32.max)).any() for a in arrays)


def _may_divide_large_integers(node: ir.Node) -> bool:
    if _types(node)[0] not in INTEGERS or attribute(node, "fmod"):
        return False
    operands = [value for value in node.inputs if value is not None]
    is_data = (search_back(value, _sources_beside_sizes, _is_data) for value in operands)
    return magnitude(operands[0]) > EXACT_IN_FLOAT and any(is_data)


def _sources_beside_sizes(value: ir.Value) -> Iterable[ir.Value | None]:
    """TensorRT computes on the host what follows from constants and sizes alone."""
    return () if is_constant(value) or producer(value, "Shape", "Size") else sources_of(value)


def _is_data(value: ir.Value) -> bool:
    node = value.producer()
    return not is_constant(value) and (node is None or bool(subgraphs(node)))


LIMITS = (
    Limit(
        name="clip-crossed-bounds",
        operators=("Clip",),
        reason="gives the wrong bound when Clip's min is above its max",
        source="an engine on TensorRT-RTX 1.4; classic importers use the same activation layer",
        run_on="8.5, rtx-1.4",
        applies=_has_crossed_bounds,
        silent=True,
    ),
    Limit(
        name="float-floor-mod",
        operators=("Mod",),
        reason="has no Mod with fmod=0 for floats",
        source="builds with TensorRT-RTX 1.7; the Mod importer of 8.5 and 10.1",
        run_on="8.5, rtx-1.7",
        applies=lambda node: _types(node)[0] in FLOATS and not attribute(node, "fmod"),
    ),
    Limit(
        name="mod-infinite-divisor",
        operators=("Mod",),
        reason="computes Mod by infinity as NaN",
        source="the Mod importer of 8.5 and 10.1, which subtracts trunc(x / y) * y",
        run_on="8.5",
        applies=_has_infinite_divisor,
        silent=True,
    ),
    Limit(
        name="pow-types",
        operators=("Pow",),
        releases="8.5-10.7",
        reason="takes Pow only of two floats of one type",
        source="elementwiseCheck in onnx-tensorrt 8.5 and 10.1; the changelog of 10.8",
        run_on="8.5",
        applies=lambda node: (
            None not in (types := set(_types(node))) and (len(types) > 1 or types & INTEGERS)
        ),
        advice="Cast both operands to float32 in the source model.",
    ),
    Limit(
        name="pow-types",
        operators=("Pow",),
        releases="10.8-10.11",
        reason="takes Pow only of a float",
        source="the changelog of NVIDIA/TensorRT 10.8 and 10.12",
        applies=lambda node: _types(node)[0] in INTEGERS,
        advice="Cast the base to float32 in the source model.",
    ),
    Limit(
        name="pow-through-float",
        operators=("Pow",),
        releases="10.12+, rtx",
        reason="raises an integer to a power in float32, which rounds the result",
        source="engines of TensorRT-RTX 1.4; the layers that the parser of 1.7 adds",
        run_on="rtx-1.4",
        applies=_has_whole_result,
        silent=True,
    ),
    Limit(
        name="int64-constant",
        operators=("Add", "Div", "Gather", "Mod", "Mul", "Sub"),
        releases="8.5-8.6",
        reason="has no INT64, and clamps this node's constant to 32 bits",
        source="onnx-tensorrt 8.5 docs/operators.md",
        run_on="8.5",
        applies=_has_wide_constant,
        silent=True,
        advice="Keep the arithmetic within 32 bits, or use TensorRT 10 or later.",
    ),
    Limit(
        name="mean-of-halves",
        operators=("Mean",),
        releases="10+, rtx",
        reason="multiplies a 16-bit Mean by a wrong factor",
        source="the Mean importer of onnx-tensorrt 10.0 and 10.1",
        run_on="rtx-1.4",
        applies=lambda node: _types(node)[0] in HALVES,
        silent=True,
    ),
    Limit(
        name="integer-floor-mod",
        operators=("Mod",),
        releases="8.5-8.6",
        reason="computes an integer Mod in float32 once it is fused, which is wrong above 2^24",
        source=BUILDS,
        run_on="8.5",
        applies=_may_divide_large_integers,
        silent=True,
    ),
    Limit(
        name="nan-dropped",
        operators=("IsNaN",),
        reason="drops NaN in Min, Max, Clip and Relu, so that this IsNaN misses it",
        source="https://github.com/NVIDIA/TensorRT/issues/4758",
        run_on="8.5, rtx-1.4",
        applies=lambda node: producer(node.inputs[0], *NAN_DROPPING),
        silent=True,
    ),
)
