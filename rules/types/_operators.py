"""Rebuilds a node so that it computes in the carrier types of its operands."""

from typing import Any

import onnx_ir as ir

from onnxfix.graph import Builder, Expr, attribute, dims, is_constant
from onnxfix.graph.analysis.bounds import type_bounds
from onnxfix.rewrite import Declined
from onnxfix.targets.element_types import SAMPLING, T

from .._lib.types import uint64 as _uint64
from .._lib.types.carriers import CARRIERS, carried, converted, from_carrier, held, wrapped
from .._lib.types.retype import needs_carrier


def _again(node: ir.Node, op: Builder, operands: dict[ir.Value, Expr]) -> list[Expr]:
    first, *others = [operands.get(value, op(value)) if value else None for value in node.inputs]
    if node.op_type in ("Clip", "Max", "Min") and first is not None and first.dtype == T.INT64:
        return [_by_comparison(node.op_type, first, *others)]
    return op.again(first, *others)


def _by_comparison(op_type: str, result: Expr, *others: Expr | None) -> Expr:
    """onnxruntime's own INT64 kernels for these misjudge numbers between 2^31 and 2^32."""
    for position, other in enumerate(others):
        if other is not None:
            larger = op_type == "Max" or (op_type == "Clip" and position == 0)
            result = result.op.Where(result < other if larger else result > other, other, result)
    return result


def _operands(node: ir.Node) -> list[ir.Value]:
    return list(dict.fromkeys(value for value in node.inputs if value and needs_carrier(value)))


def copy(node: ir.Node, op: Builder, dtype: ir.DataType, ordered: bool) -> list[Expr]:
    """Every result is one of the operands' values, so any type that holds them will do."""
    # Float suits every operator, and holds 8 bits even in an engine that runs it as FP16.
    carrier = T.FLOAT if dtype.bitwidth <= 8 else CARRIERS[dtype]
    operands = {v: held(op(v), carrier) for v in _operands(node) if not is_constant(v)}
    if operands and node.op_type not in {"MaxPool", "Resize", *SAMPLING}:
        carrier = next(iter(operands.values())).dtype if dtype.bitwidth <= 8 else carrier
    operands |= {v: held(op(v), carrier) for v in _operands(node) if v not in operands}
    operands = {value: x.cast(carrier) for value, x in operands.items()}
    flip = ordered and dtype == T.UINT64 and not all(map(_uint64.is_small, operands.values()))
    if flip:
        operands = {value: _uint64.flip_sign_bit(x) for value, x in operands.items()}
    results = _again(node, op, operands)
    for position, old in enumerate(node.outputs):
        if needs_carrier(old):
            result = _uint64.flip_sign_bit(results[position]) if flip else results[position]
            if node.op_type.startswith("Reduce") and not flip:
                result = _with_empty_case(node, result, dtype)
            results[position] = from_carrier(result, dtype)
    return results


def _with_empty_case(node: ir.Node, result: Expr, dtype: ir.DataType) -> Expr:
    """The extreme of no values is the far end of the type's range, not the carrier's."""
    shape = dims(node.inputs[0])
    if shape is not None and all(shape):
        return result
    low, high = type_bounds(dtype)
    if node.op_type == "ReduceMax":
        return result.op.Where(result < low, low, result)
    if dtype == T.UINT64:
        return result.op.Where(result.op.Size(node.inputs[0]) > 0, result, -1)
    return result.op.Where(result > high, high, result)


def compute(node: ir.Node, op: Builder, dtype: ir.DataType) -> Expr:
    operands = {value: carried(op(value)) for value in _operands(node)}
    if node.op_type == "Sign" and not dtype.is_signed():
        return from_carrier((~op.Equal(*operands.values(), 0)).cast(CARRIERS[dtype]), dtype)
    if dtype == T.UINT64 and not all(map(_uint64.is_small, operands.values())):
        unsigned = _unsigned(node, op, [operands.get(value) for value in node.inputs if value])
        if unsigned is not None:
            return from_carrier(unsigned, dtype)
    changes: dict[str, Any] = {"fmod": 0} if node.op_type == "Mod" and not dtype.is_signed() else {}
    (result,) = op.again(*(operands.get(v, v) if v else None for v in node.inputs), **changes)
    if not needs_carrier(node.outputs[0]):
        return result
    fits = node.op_type in ("Mod", "Range", "Relu", "Sign")
    fits |= node.op_type in ("Abs", "Div") and not dtype.is_signed()
    if dtype == T.UINT64 and not fits and not _uint64.is_small(result):
        return from_carrier(_uint64.after_overflow(result), dtype)
    return from_carrier(result if fits else wrapped(result, dtype), dtype)


def _unsigned(node: ir.Node, op: Builder, operands: list[Expr | None]) -> Expr | None:
    """The operators for which the top bit of a UINT64 is not just a sign."""
    a, b = operands[0], operands[-1]
    if node.op_type in ("Pow", "PRelu", "ReduceL1"):
        raise Declined("its UINT64 operand may be 2^63 or more")
    if a is None or b is None:
        return None
    match node.op_type:
        case "Abs":
            return a
        case "Div":
            return _uint64.divide(a, b)
        case "Mod":
            return _uint64.after_overflow(a - _uint64.divide(a, b) * b)
    return None


def shrink(op: Builder) -> Expr:
    """Its thresholds are floats even for integers, and the lower one is negative."""
    x = op.input(0)
    if x.dtype.bitwidth > 16:
        raise Declined("float32 would round its integers")
    return from_carrier(converted(op.again(converted(x, T.FLOAT))[0], x.dtype), x.dtype)


def create(node: ir.Node, op: Builder) -> Expr:
    dtype = op(node.outputs[0]).dtype
    carrier = CARRIERS.get(dtype, dtype)
    if node.op_type == "EyeLike":
        return from_carrier(op.again(carried(op.input(0)), dtype=carrier)[0], dtype)
    fill = attribute(node, "value").numpy().astype(carrier.numpy())
    return from_carrier(op.again(value=fill)[0], dtype)
