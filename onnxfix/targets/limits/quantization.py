"""What QuantizeLinear and DequantizeLinear may be used for."""

import math
from collections.abc import Iterable
from functools import partial

import numpy as np
import onnx_ir as ir

from onnxfix.graph import attribute, constant, dims, is_constant, named_input, producer, stored
from onnxfix.graph.traits import BLOCK_MOVES, SELECTIONS
from onnxfix.graph.walks import behind, search_back
from onnxfix.targets.capabilities import NO_INT8_CONVOLUTION
from onnxfix.targets.limit import Limit
from onnxfix.targets.releases import OLD_RTX

_T = ir.DataType
_Q, _DQ = "QuantizeLinear", "DequantizeLinear"
_PARSER = "QuantDequantLinearHelper in onnx-tensorrt 8.5 and 10.1"
_BUILDER = "the builders of TensorRT-RTX 1.4 and 1.7"
_ADVICE = "Quantise the float model again, to int8 with zero point 0 and constant scales."
_FOUR_BITS = (_T.INT4, _T.FLOAT4E2M1)

SELECTING = SELECTIONS | BLOCK_MOVES | {"MaxPool"}
"""Operators that only pick elements of their first input, so that it keeps its quantisation."""


def quantized_type(node: ir.Node) -> ir.DataType | None:
    """The type that a QuantizeLinear writes, or a DequantizeLinear reads."""
    if (zero := named_input(node, 2)) is not None:
        return zero.dtype
    if node.op_type == _Q:
        return _T(attribute(node, "output_dtype") or _T.UINT8)
    return node.inputs[0].dtype if node.inputs[0] else None


def _type_outside(node: ir.Node, *accepted: ir.DataType) -> bool:
    return quantized_type(node) not in (None, *accepted) and not _is_taken_for_signed(node)


def _is_asymmetric(node: ir.Node) -> bool:
    zero = constant(named_input(node, 2))
    return zero is not None and bool(zero.astype(np.float32).any())


def _is_taken_for_signed(node: ir.Node) -> bool:
    follows_quantize = node.op_type == _Q or producer(node.inputs[0], _Q) is not None
    return quantized_type(node) == _T.UINT8 and follows_quantize and not _is_asymmetric(node)


def _is_run_time(node: ir.Node, position: int) -> bool:
    value = named_input(node, position)
    return value is not None and not is_constant(value)


def _has_bad_scale(node: ir.Node) -> bool:
    scale = constant(named_input(node, 1))
    return scale is not None and not (scale.astype(np.float32) > 0).all()


def _has_many_scales(node: ir.Node) -> bool:
    return any(size != 1 for size in dims(named_input(node, 1)) or ())


def _axis_size(node: ir.Node) -> int | None:
    shape, axis = dims(node.inputs[0]) or (), attribute(node, "axis", 1)
    return shape[axis] if -len(shape) <= axis < len(shape) else None


def _has_dynamic_axis(node: ir.Node) -> bool:
    if None in (dims(named_input(node, 1)) or ()):
        return True
    per_axis = _has_many_scales(node) and not attribute(node, "block_size")
    return per_axis and dims(node.inputs[0]) is not None and _axis_size(node) is None


def _has_inner_blocks(node: ir.Node) -> bool:
    rank = len(dims(node.inputs[0]) or ())
    if not (rank and attribute(node, "block_size") and _has_many_scales(node)):
        return False
    return bool(rank == 1 or attribute(node, "axis") % rank < rank - 2)


def _last_block_is_short(node: ir.Node, divides_evenly: bool) -> bool:
    block, size = attribute(node, "block_size"), _axis_size(node)
    if not block or size is None or size <= block or size % block == 0:
        return False
    return (size % math.ceil(size / block) == 0) == divides_evenly


def _has_odd_size(node: ir.Node, first_axis: int) -> bool:
    shape = dims(node.inputs[0])
    is_odd = shape is not None and all(size and size % 2 for size in shape[first_axis:])
    return quantized_type(node) in _FOUR_BITS and is_odd


def _reads_moved_weight(node: ir.Node) -> bool:
    value = behind(node.inputs[0], *SELECTING)
    return value is not None and value is not node.inputs[0] and stored(value) is not None


def _dequantizer(value: ir.Value | None) -> ir.Node | None:
    node = producer(search_back(value, _moved_from, _is_dequantized), _DQ)
    return node if node is not None and quantized_type(node) == _T.INT8 else None


def _moved_from(value: ir.Value) -> Iterable[ir.Value | None]:
    mover = producer(value, *SELECTING, "Concat", "Resize", "Pad", "Mul")
    if mover is None or (mover.op_type == "Mul" and not is_constant(mover.inputs[1])):
        return ()
    return mover.inputs[:1]


def _is_dequantized(value: ir.Value) -> bool:
    return producer(value, _DQ) is not None


def _is_int8_convolution(node: ir.Node) -> bool:
    return all(_dequantizer(value) is not None for value in node.inputs[:2])


_limit = partial(Limit, operators=(_Q, _DQ), source=_PARSER, advice=_ADVICE)


QDQ_LIMITS = (
    _limit(
        name="quantized-uint8",
        releases="10+, rtx",
        reason="builds uint8 quantisation as int8, which clips it at 127",
        source=f"{_PARSER}; an engine of TensorRT-RTX 1.4",
        applies=_is_taken_for_signed,
        silent=True,
        run_on="rtx-1.4",
    ),
    _limit(
        name="quantized-type",
        releases="8.5-8.6",
        reason="quantises only to int8",
        applies=lambda node: quantized_type(node) not in (None, _T.INT8),
        run_on="8.5",
    ),
    _limit(
        name="quantized-type",
        releases="10.0-10.7",
        reason="quantises only to int8, int4 and float8e4m3fn",
        source=f"{_PARSER}; the changelog of 10.8",
        applies=lambda node: _type_outside(node, _T.INT8, _T.INT4, _T.FLOAT8E4M3FN),
    ),
    _limit(
        name="quantized-type",
        releases="10.8+, rtx",
        reason="quantises only to int8, int4, float8e4m3fn and float4e2m1",
        source=_BUILDER,
        applies=lambda node: _type_outside(node, _T.INT8, _T.FLOAT8E4M3FN, *_FOUR_BITS),
        run_on="rtx-1.4, rtx-1.7",
    ),
    _limit(
        name="quantized-zero-point",
        reason="needs zero point 0",
        applies=_is_asymmetric,
        run_on="8.5",
    ),
    _limit(
        name="quantized-run-time-zero-point",
        reason="needs a constant zero point",
        source=_BUILDER,
        applies=lambda node: _is_run_time(node, 2),
        run_on="rtx-1.4, rtx-1.7",
    ),
    _limit(
        name="quantized-omitted-zero-point",
        releases="8.5-8.6",
        reason="needs the zero point to be given",
        applies=lambda node: named_input(node, 2) is None,
        run_on="8.5",
    ),
    _limit(
        name="quantized-run-time-scale",
        releases="8.5+",
        reason="needs a constant scale",
        source="the API documentation of IQuantizeLayer",
        applies=lambda node: _is_run_time(node, 1),
        run_on="8.5",
    ),
    _limit(
        name="quantized-scale",
        releases="8.5+",
        reason="needs positive scales",
        applies=_has_bad_scale,
        run_on="8.5",
    ),
    _limit(
        name="quantized-scale",
        releases="rtx",
        reason="needs positive scales",
        source=_BUILDER,
        applies=lambda node: quantized_type(node) != _T.INT4 and _has_bad_scale(node),
        run_on="rtx-1.4, rtx-1.7",
    ),
    _limit(
        name="quantized-scale-type",
        releases="8.5-8.6",
        reason="reads an FP16 scale as FP32",
        applies=lambda node: node.inputs[1] is not None and node.inputs[1].dtype == _T.FLOAT16,
        run_on="8.5",
    ),
    _limit(
        name="quantized-default-axis",
        releases="8.5-10.1",
        reason="takes an omitted axis for 0, where the standard says 1",
        applies=lambda node: "axis" not in node.attributes and _has_many_scales(node),
        silent=True,
        run_on="8.5",
    ),
    _limit(
        name="quantized-dynamic-axis",
        reason="needs a static size for an axis that has its own scales",
        source=f"{_PARSER}; {_BUILDER}",
        applies=_has_dynamic_axis,
        run_on="rtx-1.4, rtx-1.7",
    ),
    _limit(
        name="quantized-block-axis",
        reason="has blocks of scales only along the last two axes of a matrix",
        source=_BUILDER,
        applies=_has_inner_blocks,
        run_on="rtx-1.4, rtx-1.7",
    ),
    _limit(
        name="quantized-unit-block",
        reason="needs blocks of more than one element",
        source=f"{_PARSER}; {_BUILDER}",
        applies=lambda node: (
            attribute(node, "block_size")
            and _has_many_scales(node)
            and 1 in (attribute(node, "block_size"), _axis_size(node))
        ),
        run_on="rtx-1.4, rtx-1.7",
    ),
    _limit(
        name="quantized-short-block",
        reason="needs the axis to divide into whole blocks",
        source=f"{_PARSER}; {_BUILDER}",
        applies=lambda node: _last_block_is_short(node, divides_evenly=False),
        run_on="rtx-1.4, rtx-1.7",
    ),
    _limit(
        name="quantized-inferred-block",
        reason="infers the block size from the shapes, which is wrong when the last block is short",
        source=f"{_PARSER}; {_BUILDER}",
        applies=lambda node: _last_block_is_short(node, divides_evenly=True),
        silent=True,
    ),
    _limit(
        name="quantized-odd-size",
        releases="10+",
        reason="needs an even last dimension for 4-bit types",
        applies=lambda node: _has_odd_size(node, -1),
    ),
    _limit(
        name="quantized-odd-size",
        releases="rtx",
        reason="needs an even number of elements for 4-bit types",
        source=_BUILDER,
        applies=lambda node: _has_odd_size(node, 0),
        run_on="rtx-1.4, rtx-1.7",
    ),
    _limit(
        name="quantized-scalar",
        releases=f"8.5-8.6, {OLD_RTX}",
        reason="cannot quantise a scalar",
        source=f"{_PARSER}; {_BUILDER}",
        applies=lambda node: dims(node.inputs[0]) == (),
        run_on="rtx-1.4",
    ),
    _limit(
        name="quantized-integer-input",
        reason="quantises only floating-point tensors",
        source=_BUILDER,
        operators=(_Q,),
        applies=lambda node: node.inputs[0] is not None and node.inputs[0].dtype == _T.INT32,
        run_on="rtx-1.4, rtx-1.7",
    ),
    _limit(
        name="quantized-output-type",
        releases=f"8.5-10.1, {OLD_RTX}",
        reason="takes output_dtype for the quantised type",
        source=f"{_PARSER}; {_BUILDER}",
        operators=(_DQ,),
        applies=lambda node: attribute(node, "output_dtype"),
        run_on="rtx-1.4",
    ),
    _limit(
        name="quantized-moved-weight",
        reason="needs a quantised weight to go straight into DequantizeLinear",
        source=_BUILDER,
        operators=(_DQ,),
        applies=_reads_moved_weight,
        run_on="rtx-1.4, rtx-1.7",
    ),
)

LIMITS = (
    *QDQ_LIMITS,
    _limit(
        name="int8-convolution",
        releases=NO_INT8_CONVOLUTION,
        reason="has no INT8 convolution",
        source="the builder of TensorRT-RTX 1.4, run without a GPU",
        operators=("Conv", "ConvTranspose"),
        applies=_is_int8_convolution,
        advice="Use TensorRT-RTX 1.7, and pass --target rtx-1.7.",
        run_on="rtx-1.4",
    ),
)
