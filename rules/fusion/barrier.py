import math
from typing import ClassVar

import onnx_ir as ir

from onnxfix.errors import Declined
from onnxfix.graph import Builder, Expr, dims, is_constant, producer
from onnxfix.rewrite import Context, NodeRule, Stage
from onnxfix.settings import Options
from onnxfix.targets.element_types import MAX_RANK

from .._lib.barrier import scattered


class Barrier(NodeRule):
    """Keep TensorRT from fusing across a tensor that --barrier names.

    For a fault that only a fused kernel has, which `onnxfix diagnose` finds. The tensor is
    scattered over itself, which changes no value and no output of the model, and which TensorRT
    runs as a kernel of its own. An Identity is dropped, and TensorRT-RTX fuses across a model
    output. It costs up to three more kernels, and two more copies of the tensor in every run.
    """

    name = "barrier"
    stage = Stage.START
    example = "g (float[8,8] x) => (float[8,8] y) { h = Exp(x) y = Sin(h) }"
    example_options: ClassVar[Options] = {"barrier": ["h"]}
    near_miss = """
        g (float[8,8] x) => (float[8,8] y) <int64[1] axis = {0}, int64[1,1] first = {0}> {
            row = Unsqueeze(x, axis)
            same = ScatterND(row, first, row)
            h = Squeeze(same, axis)
            y = Sin(h)
        }
    """

    def detect(self, node: ir.Node, context: Context) -> str | None:
        costs = [
            f"a barrier at {value.name!r} costs up to 3 more kernels and 2 copies of {_size(value)}"
            for value in _wanted(node, context)
        ]
        return "; ".join(costs) or None

    def fix(self, node: ir.Node, op: Builder, context: Context) -> dict[ir.Value, Expr]:
        return {value: _scattered(op(value)) for value in _wanted(node, context)}


def _wanted(node: ir.Node, context: Context) -> list[ir.Value]:
    named = (value for value in node.outputs if value.name in context.settings.barrier)
    return [value for value in named if not _has_barrier(value)]


def _has_barrier(value: ir.Value) -> bool:
    squeeze = producer(value, "Squeeze")
    scatter = producer(squeeze.inputs[0], "ScatterND") if squeeze else None
    return scatter is not None and scatter.inputs[0] is scatter.inputs[2]


def _scattered(x: Expr) -> Expr:
    if is_constant(x.value):
        raise Declined("it is a constant, which TensorRT computes while it builds")
    if len(dims(x.value) or ()) >= MAX_RANK:
        raise Declined(f"it needs one more axis, and TensorRT allows {MAX_RANK}")
    return scattered(x)


def _size(value: ir.Value) -> str:
    shape = dims(value)
    if shape is None or None in shape or value.dtype is None:
        return "the tensor"
    return f"its {math.prod(n or 0 for n in shape) * value.dtype.itemsize:,.0f} bytes"
