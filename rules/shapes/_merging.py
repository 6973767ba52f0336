"""Neighbouring nodes that static shapes allow to be written as fewer."""

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

from onnxfix.graph import (
    Builder,
    Expr,
    attribute,
    dims,
    is_constant,
    operator,
    parameter,
    producer,
    stored,
)
from onnxfix.graph.traits import VIEWS

Change = Callable[[Builder], Mapping[ir.Value, Expr]]

_FIRST_OPSET_WITH_STEPS = 10
# Joining weights reads them into memory.
_LARGEST_JOINED = 16 << 20


def merged(node: ir.Node) -> Change | None:
    if (node.version or _FIRST_OPSET_WITH_STEPS) < _FIRST_OPSET_WITH_STEPS:
        return None
    if node.op_type in VIEWS - {"Identity"}:
        return _views(node)
    if node.op_type == "Slice":
        return _tiling_slices(node) or _slices(node)
    return {"Transpose": _transposes, "MatMul": _layers}.get(node.op_type, lambda _: None)(node)


def axis_order(node: ir.Node) -> list[int]:
    return attribute(node, "perm") or list(range(len(dims(node.inputs[0]) or ())))[::-1]


def is_static(value: ir.Value | None) -> bool:
    """And not empty."""
    return (shape := dims(value)) is not None and all(shape)


def _shape(value: ir.Value | None) -> list[Any]:
    return list(dims(value) or ())


def _only_reader(value: ir.Value | None) -> ir.Node | None:
    if value is None or len(value.uses()) != 1 or value.is_graph_output():
        return None
    return value.consumers()[0] if value.consumers()[0].graph is value.graph else None


def _feeder(node: ir.Node, *operators: str) -> ir.Node | None:
    """The node before it, if nothing else reads that."""
    return producer(node.inputs[0], *operators) if _only_reader(node.inputs[0]) else None


def _views(node: ir.Node) -> Change | None:
    first, result = _feeder(node, *VIEWS), node.outputs[0]
    if first is None or not is_static(result):
        return None
    return lambda op: {result: _reshaped(op(first.inputs[0]), _shape(result))}


def _reshaped(x: Expr, shape: list[int]) -> Expr:
    return x if _shape(x.value) == shape else x.op.Reshape(x, x.op.vector(*shape))


def _transposes(node: ir.Node) -> Change | None:
    if (first := _feeder(node, "Transpose")) is None or dims(node.inputs[0]) is None:
        return None
    order = [axis_order(first)[axis] for axis in axis_order(node)]
    return lambda op: {node.outputs[0]: op(first.inputs[0]).transpose(order)}


def _cuts(node: ir.Node) -> dict[int, range]:
    """The places that a forward Slice with constant bounds keeps, on each axis that it names."""
    shape, settings = _shape(node.inputs[0]), filter(None, node.inputs[1:])
    if operator(node) != "Slice" or not is_static(node.outputs[0]) or not is_static(node.inputs[0]):
        return {}
    if not all(map(is_constant, settings)):
        return {}
    starts, ends = parameter(node, "starts"), parameter(node, "ends")
    axes, steps = (
        parameter(node, "axes", range(len(starts))),
        parameter(node, "steps", [1] * len(starts)),
    )
    cuts = zip(axes, starts, ends, steps, strict=True)
    return {} if min(steps) < 1 else {a % len(shape): range(shape[a])[s:e:n] for a, s, e, n in cuts}


def _slices(node: ir.Node) -> Change | None:
    """Once every reader of a Slice cuts on its own, that Slice goes."""
    first = producer(node.inputs[0], "Slice")
    if first is None or first.outputs[0].is_graph_output() or not (before := _cuts(first)):
        return None
    if not all(_cuts(reader) for reader in first.outputs[0].consumers()):
        return None
    cuts = before | {
        axis: before[axis][cut.start : cut.stop : cut.step] if axis in before else cut
        for axis, cut in _cuts(node).items()
    }
    starts, ends, steps = (
        [getattr(c, part) for c in cuts.values()] for part in ("start", "stop", "step")
    )
    return lambda op: {
        node.outputs[0]: op.Slice(op(first.inputs[0]), starts, ends, list(cuts), steps)
    }


def _tiling_slices(node: ir.Node) -> Change | None:
    """Slices that share out one axis between them, as in a roll, are a Split."""
    source = node.inputs[0]
    if source is None or len(own := _cuts(node)) != 1 or source.dtype == ir.DataType.BOOL:
        return None
    (axis,) = own
    others = (n for n, at in source.uses() if at == 0 and n.graph is node.graph and n is not node)
    readers = [node, *others]
    parts = [(cuts[axis], n.outputs[0]) for n in readers if list(cuts := _cuts(n)) == [axis]]
    ordered = sorted(parts, key=lambda part: part[0].start)
    if len(parts) < 2 or [n for cut, _ in ordered for n in cut] != list(
        range(_shape(source)[axis])
    ):
        return None

    def split(op: Builder) -> dict[ir.Value, Expr]:
        sizes = [len(cut) for cut, _ in ordered]
        pieces = op.call("Split", op(source), split=sizes, axis=axis, outputs=len(sizes))
        by_result = dict(zip((value for _, value in ordered), pieces, strict=True))
        return {value: by_result[value] for _, value in parts}

    return split


class _Layer(NamedTuple):
    weight: ir.Value
    bias: ir.Value | None
    result: ir.Value


def _layer(node: ir.Node) -> _Layer | None:
    weight, result = node.inputs[-1], node.outputs[0]
    if operator(node) != "MatMul" or weight is None or len(_shape(weight)) != 2:
        return None
    if stored(weight) is None or not is_static(result) or weight.dtype != ir.DataType.FLOAT:
        return None
    if (adder := _only_reader(result)) is not None and operator(adder) == "Add":
        bias = next(value for value in adder.inputs if value is not result)
        if bias is not None and stored(bias) is not None and _shape(bias) == _shape(weight)[1:]:
            return _Layer(weight, bias, adder.outputs[0])
    return _Layer(weight, None, result)


def _layers(node: ir.Node) -> Change | None:
    """Linear layers on one input become one. Between Reshapes, its bias costs no node as a Gemm."""
    source = node.inputs[0]
    if source is None or (own := _layer(node)) is None or not is_static(source):
        return None
    siblings = (n for n in source.consumers() if n.graph is node.graph and n is not node)
    others = [
        layer
        for layer in map(_layer, (n for n in siblings if n.inputs[0] is source))
        if layer is not None and (layer.bias is None) == (own.bias is None)
    ]
    is_small = all(math.prod(_shape(x.weight)) * 4 <= _LARGEST_JOINED for x in (own, *others))
    layers = [own, *others] if is_small and (len(others) > 1 or own.bias is not None) else [own]
    is_fed = producer(source, *VIEWS) is not None and len(source.uses()) == len(layers)
    readers = (_only_reader(layer.result) for layer in layers)
    is_read = all(n is not None and n.op_type in VIEWS and is_static(n.outputs[0]) for n in readers)
    is_gemm = own.bias is not None and (len(_shape(source)) == 2 or (is_fed and is_read))
    if len(layers) == 1 and not is_gemm:
        return None

    def join(op: Builder) -> dict[ir.Value, Expr]:
        x, weight = op(source), _joined(op, [layer.weight for layer in layers])
        bias = None if own.bias is None else _joined(op, [layer.bias for layer in layers])
        if is_gemm:
            y = op.Gemm(
                _reshaped(x, [math.prod(_shape(source)[:-1]), _shape(source)[-1]]), weight, bias
            )
        else:
            y = x @ weight if bias is None else x @ weight + bias
        widths = [_shape(layer.result)[-1] for layer in layers]
        parts = (
            [y]
            if len(layers) == 1
            else op.call("Split", y, split=widths, axis=y.rank - 1, outputs=len(layers))
        )
        return {
            x.result: _reshaped(part, _shape(x.result))
            for x, part in zip(layers, parts, strict=True)
        }

    return join


def _joined(op: Builder, weights: list[ir.Value | None] | list[ir.Value]) -> Expr:
    if len(weights) == 1:
        return op(weights[0])
    return op.constant(np.concatenate([op(weight).numpy() for weight in weights], -1))
