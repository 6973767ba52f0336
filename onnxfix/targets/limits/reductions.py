"""Reduce operators and softmax."""

import math

import onnx_ir as ir

from onnxfix.graph import attribute, dims, parameter
from onnxfix.graph.traits import REDUCTIONS, TRANSFORMING_REDUCTIONS
from onnxfix.targets.limit import BUILDS, Limit

_PARSER = "onnx-tensorrt's importers, 8.5 to 10.1"


def reduces_nothing(node: ir.Node) -> bool:
    return bool(attribute(node, "noop_with_empty_axes")) and not parameter(node, "axes")


def may_sum_past_fp16(node: ir.Node) -> bool:
    x = node.inputs[0]
    if x is None or x.dtype != ir.DataType.FLOAT16 or reduces_nothing(node):
        return False
    shape = dims(x)
    return shape is None or math.prod(2**16 if n is None else n for n in shape) > 2**15


def _is_empty(node: ir.Node) -> bool:
    return 0 in (dims(node.inputs[0]) or ())


LIMITS = (
    Limit(
        name="reduce-bool",
        operators=("ReduceMax", "ReduceMin"),
        reason="cannot reduce bool",
        run_on="8.5, rtx-1.7",
        applies=lambda node: node.inputs[0] and node.inputs[0].dtype == ir.DataType.BOOL,
    ),
    Limit(
        name="reduce-nothing",
        operators=TRANSFORMING_REDUCTIONS,
        reason="gets a reduction over no axes wrong: it skips the Abs, square or Log",
        run_on="rtx-1.4",
        applies=reduces_nothing,
        silent=True,
    ),
    Limit(
        name="reduce-scalar",
        operators=REDUCTIONS,
        reason="cannot reduce a scalar",
        source=BUILDS,
        run_on="8.5, rtx-1.7",
        applies=lambda node: dims(node.inputs[0]) == () and not reduces_nothing(node),
    ),
    Limit(
        name="logsumexp-overflow",
        operators=("ReduceLogSumExp",),
        releases="8.5-10",
        reason="computes ReduceLogSumExp as Log(Sum(Exp(x))), which is infinite from x = 89",
        applies=lambda node: not _is_empty(node) and not reduces_nothing(node),
        silent=True,
    ),
    Limit(
        name="logsumexp-overflow",
        operators=("ReduceLogSumExp",),
        releases="11+, rtx",
        reason="sums the exponentials of ReduceLogSumExp in FP16, which overflows from 65504 terms",
        source=BUILDS,
        run_on="rtx-1.4",
        applies=may_sum_past_fp16,
        silent=True,
    ),
    Limit(
        name="logsoftmax-underflow",
        operators=("LogSoftmax",),
        reason="computes LogSoftmax as Log(Softmax(x)), which is -inf for small probabilities",
        source=f"{_PARSER}; the layers that TensorRT-RTX 1.7 parses; run on TensorRT-RTX 1.4",
        run_on="rtx-1.4",
        applies=lambda node: not _is_empty(node),
        silent=True,
    ),
    Limit(
        name="softmax-vector",
        operators=("Softmax",),
        reason="has no Softmax of a vector",
        source=BUILDS,
        run_on="8.5, rtx-1.7",
        applies=lambda node: len(dims(node.inputs[0]) or ()) == 1 and (node.version or 13) >= 13,
    ),
    Limit(
        name="reduce-nothing",
        operators=REDUCTIONS,
        releases="8.5-8.6",
        reason="ignores noop_with_empty_axes, and reduces every axis",
        run_on="8.5",
        applies=reduces_nothing,
        silent=True,
    ),
    Limit(
        name="reduce-empty-axes",
        operators=REDUCTIONS,
        releases="8.5-8.6",
        reason="takes an empty list of axes for none, where the standard says all",
        applies=lambda node: parameter(node, "axes") == [] and not reduces_nothing(node),
        silent=True,
    ),
    Limit(
        name="search-vector",
        operators=("ArgMax", "ArgMin"),
        releases="8.5-10",
        reason="has no ArgMax or ArgMin of a vector",
        source=f"{_PARSER}, which hand it to a TopK layer as it is",
        run_on="8.5",
        applies=lambda node: len(dims(node.inputs[0]) or ()) == 1,
    ),
)
