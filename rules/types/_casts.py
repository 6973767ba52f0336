"""Rewrites the Casts into and out of a run of nodes that compute in carrier types."""

import numpy as np
import onnx_ir as ir

from onnxfix.errors import Declined
from onnxfix.graph import Builder, Expr, dims, is_constant, producer
from onnxfix.rewrite import Context
from onnxfix.targets.capabilities import NO_SCALAR_DEQUANTIZE
from onnxfix.targets.element_types import T

from .._lib.types.carriers import CARRIERS, converted, from_carrier, held
from .._lib.types.minifloat import MINIFLOATS
from .._lib.types.retype import prepend

_UINT8_PARTNERS = (T.FLOAT, T.FLOAT16)


def can_improve(cast: ir.Node, context: Context) -> bool:
    """Whether a rewrite helps. Any other Cast goes when its readers are rewritten, or must stay."""
    source, result = cast.inputs[0], cast.outputs[0]
    if source is None or source.dtype is None or result.dtype is None:
        return False
    classic = not context.target.releases.rtx
    if source.dtype in CARRIERS:
        return (
            is_constant(source)
            or producer(source, "Cast") is not None
            or result.dtype in CARRIERS
            or _reads_input_from_subgraph(cast, context)
            or _must_dequantise(source, classic)
            or (classic and source.dtype == T.UINT8 and result.dtype not in _UINT8_PARTNERS)
        )
    is_output = result in context.model.graph.outputs
    if result.dtype == T.UINT8:
        return classic and is_output and source.dtype not in _UINT8_PARTNERS
    dequantised = any(use.node.op_type == "DequantizeLinear" for use in result.uses())
    return result.dtype == T.INT8 and (dequantised or (classic and is_output))


def improve(cast: ir.Node, op: Builder, context: Context) -> Expr | None:
    x, result = op.input(0), op(cast.outputs[0])
    if x.dtype not in CARRIERS:
        exact = held(result, T.FLOAT).cast(T.FLOAT)
        if result.dtype == T.UINT8:
            return from_carrier(exact, T.UINT8)
        return op.QuantizeLinear(exact, 1.0, np.int8(0), axis=_axis(op))
    if _reads_input_from_subgraph(cast, context):
        assert cast.graph is not None
        if cast.outputs[0].is_graph_output():
            op.replace({cast.outputs[0]: op.Identity(result)})
        cast.graph.remove(cast)
        prepend(context.model.graph, cast)
        return None
    if _must_dequantise(x.value, classic=not context.target.releases.rtx):
        if dims(x.value) == () and context.target.includes(NO_SCALAR_DEQUANTIZE):
            raise Declined("only DequantizeLinear reads INT8, and not a scalar; give it shape [1]")
        x = from_carrier(op.DequantizeLinear(x, 1.0, np.int8(0), axis=_axis(op)), x.dtype)
    elif x.dtype == T.UINT8 and x.value.is_graph_input():
        x = from_carrier(x.cast(T.FLOAT), x.dtype)
    if result.dtype in MINIFLOATS:
        return op.again(converted(x, T.FLOAT))[0]
    return from_carrier(converted(x, result.dtype), result.dtype)


def _axis(op: Builder) -> int | None:
    """One scale ignores the axis, but the parser still checks the default against the rank."""
    return 0 if op.opset >= 13 else None


def _reads_input_from_subgraph(cast: ir.Node, context: Context) -> bool:
    graph = context.model.graph
    return cast.graph is not graph and cast.inputs[0] in graph.inputs


def _must_dequantise(value: ir.Value, classic: bool) -> bool:
    """A scale of 1 reads INT8 exactly where Cast cannot."""
    quantised = producer(value, "QuantizeLinear") is not None
    return value.dtype == T.INT8 and (quantised or (classic and value.is_graph_input()))
