"""A model's inputs and outputs, and changing their types."""

from collections.abc import Collection

import onnx_ir as ir

from onnxfix.graph import runtime_inputs
from onnxfix.graph.proto.serialize import DECLARED
from onnxfix.rewrite import Declined
from onnxfix.targets.element_types import T

from .._lib.types.carriers import CARRIERS
from .._lib.types.retype import widen_output, widen_source


def bindings(model: ir.Model) -> list[ir.Value]:
    values = dict.fromkeys((*runtime_inputs(model), *model.graph.outputs))
    return [value for value in values if isinstance(value.type, ir.TensorType)]


def describe(value: ir.Value) -> str:
    return f"{'input' if value.is_graph_input() else 'output'} {value.name!r}"


def describe_widening(value: ir.Value) -> str:
    """`input 'x' is UINT16, where it takes INT32`."""
    assert value.dtype is not None
    text = f"{describe(value)} is {value.dtype.name}"
    if value.dtype not in CARRIERS:
        return text
    same_bits = " with the same bits" if value.dtype == T.UINT64 else ""
    return f"{text}, where it takes {CARRIERS[value.dtype].name}{same_bits}"


def widen(model: ir.Model, values: Collection[ir.Value]) -> None:
    """Bind `values` as their carrier types, under the same names."""
    for value in values:
        if value.dtype not in CARRIERS:
            raise Declined(f"no type that TensorRT has can stand for {value.dtype}")
    for value in values:
        if value.is_graph_input():
            widen_source(model, value)
            continue
        position = list(model.graph.outputs).index(value)
        wide = widen_output(model, model.graph, position)
        value.name, wide.name = wide.name, value.name
        if DECLARED in value.meta:
            wide.meta[DECLARED] = wide.type, value.meta.pop(DECLARED)[1]
