"""Sizes that depend on the data."""

from collections.abc import Sequence

import onnx_ir as ir

from onnxfix.graph import dims, is_model_input, named_input, producer
from onnxfix.graph.traits import (
    ARITHMETIC,
    COMMON_FUNCTIONS,
    COMPARISONS,
    FOLDS,
    LOGIC,
    MEANS,
    ROUNDINGS,
    SELECTIONS,
    SIZE_INPUTS,
    VIEWS,
    operator_set,
)
from onnxfix.graph.walks import Test, reach, search_back, sources_of
from onnxfix.targets.limit import BUILDS, Limit

# The limits on sizes from data do not cover OneHot and Split.
ANY_SIZE_INPUTS = {op: at for op, at in SIZE_INPUTS.items() if op not in ("OneHot", "Split")}
INTEGER_SIZE_INPUTS = {op: at for op, at in ANY_SIZE_INPUTS.items() if op != "Resize"}
_SIZE_TYPES = (ir.DataType.INT32, ir.DataType.INT64)
_PACKING = VIEWS - {"Flatten"} | {"Cast", "Concat"}
"""How sizes are put into a vector. Flatten makes a matrix."""
# TensorRT tries to work a size out before the engine runs, by following these back to the inputs.
_FOLLOWED = SELECTIONS | ARITHMETIC | COMPARISONS | LOGIC | ROUNDINGS | COMMON_FUNCTIONS | FOLDS
_FOLLOWED |= MEANS | operator_set("""
    Cast Clip Concat Elu Gelu Gemm GlobalMaxPool HardSigmoid IsNaN MatMul Pad ReduceL1 ReduceL2 Sign
    Softplus Trilu Where
""")


def sizes_from_data(node: ir.Node) -> list[ir.Value]:
    """The integers in a node's sizes that follow from a static input of a type other than int."""
    operands = (named_input(node, position) for position in INTEGER_SIZE_INPUTS[node.op_type])
    packed = reach(filter(_is_size, operands), lambda v: _parts(v) if _follows_from_data(v) else ())
    return [value for value in packed if not _parts(value) and _follows_from_data(value)]


def _parts(value: ir.Value) -> Sequence[ir.Value | None]:
    """The integers that are only packed into `value`."""
    packer = producer(value, *_PACKING)
    if packer is None or not _is_size(packer.inputs[0]):
        return ()
    return packer.inputs if packer.op_type == "Concat" else packer.inputs[:1]


def _is_sized_by_data(node: ir.Node) -> bool:
    operands = (named_input(node, position) for position in ANY_SIZE_INPUTS[node.op_type])
    return any(value is not None and _follows_from_data(value) for value in operands)


def _is_size(value: ir.Value | None) -> bool:
    return value is not None and value.dtype in _SIZE_TYPES


def _follows_from_data(size: ir.Value) -> bool:
    return has_origin(size, _is_static_data)


def has_origin(size: ir.Value | None, wanted: Test) -> bool:
    """Whether TensorRT's trace of a size reaches a `wanted` value."""
    return search_back(size, traced_sources, wanted) is not None


def traced_sources(size: ir.Value) -> Sequence[ir.Value | None]:
    return sources_of(size) if producer(size, *_FOLLOWED) else ()


def _is_static_data(value: ir.Value) -> bool:
    if not is_model_input(value) or value.const_value is not None or _is_size(value):
        return False
    return None not in (dims(value) or ())


FLOAT_SIZE_LIMITS = ("float-size-input", "float-resize-input")
_INTEGER_OR_CONSTANT = (
    "Compute the size on the host and pass it as an integer input, or make the input that it "
    "follows from a constant with --bind INPUT=VALUE."
)

LIMITS = (
    Limit(
        name="size-from-data",
        operators=tuple(INTEGER_SIZE_INPUTS),
        releases="rtx",
        reason="takes a static input that a size follows from for a shape, which must be integer",
        source=BUILDS,
        run_on="rtx-1.4, rtx-1.7",
        applies=sizes_from_data,
    ),
    Limit(
        name="float-size-input",
        operators=tuple(ANY_SIZE_INPUTS),
        releases="8.5-8.6",
        reason="takes sizes only from shapes and integer inputs, and this one follows from data",
        source=BUILDS,
        run_on="8.5",
        applies=_is_sized_by_data,
        advice=_INTEGER_OR_CONSTANT,
    ),
    Limit(
        name="float-resize-input",
        operators=("Resize",),
        releases="rtx",
        reason="takes a Resize's size only from shapes and integer inputs, not from a float input",
        source=BUILDS,
        run_on="rtx-1.7",
        applies=_is_sized_by_data,
        advice=_INTEGER_OR_CONSTANT,
    ),
    Limit(
        name="nms-default-threshold",
        operators=("NonMaxSuppression",),
        releases="8.5+",
        reason="drops the scores up to 0 when NonMaxSuppression has no score threshold",
        source="INMSLayer in NvInfer.h, 8.5 to 11.0",
        run_on="8.5",
        applies=lambda node: named_input(node, "score_threshold") is None,
        silent=True,
    ),
    Limit(
        name="nms-class-order",
        operators=("NonMaxSuppression",),
        releases="8.5+",
        reason="sorts the boxes of all classes together, where onnxruntime goes class by class",
        source="INMSLayer in NvInfer.h, 8.5 to 11.0",
        run_on="8.5",
        applies=lambda node: (dims(node.inputs[1]) or ())[1:2] not in ((), (1,)),
        silent=True,
    ),
)
