"""Mends two kinds of operand that ONNX forbids and old converters write."""

import numpy as np
import onnx_ir as ir

from onnxfix.graph.analysis.bounds import bounds, type_bounds, within
from onnxfix.graph.analysis.constants import is_constant
from onnxfix.graph.inference.shapes import infer
from onnxfix.graph.io.mistyped import of_one_type
from onnxfix.graph.labels import label, operator
from onnxfix.graph.names import names_of
from onnxfix.graph.scopes import walk
from onnxfix.graph.values import dims

_INT32, _INT64 = ir.DataType.INT32, ir.DataType.INT64


def retype_integers(model: ir.Model) -> list[str]:
    """Give INT32 and INT64 constants the type of the operands beside them. Returns the nodes."""
    mended: list[str] = []
    while found := [node for node in walk(model.graph) if _retype_constants(model, node)]:
        mended += map(label, found)
        infer(model)  # a result that changes its type may mix with others in turn
    return list(dict.fromkeys(mended))


def align_slopes(model: ir.Model) -> list[str]:
    """Put a PRelu's vector of slopes on the channel axis, if it cannot be meant for the last."""
    found = [node for node in walk(model.graph) if _has_channel_slopes(node)]
    for node in found:
        x, slope = node.inputs
        shape = np.array([-1, *[1] * (len(dims(x) or ()) - 2)], np.int64)
        sizes = _add_before(model, node, "Constant", [], ir.AttrTensor("value", ir.Tensor(shape)))
        node.replace_input_with(1, _add_before(model, node, "Reshape", [slope, sizes]))
    if found:
        infer(model)
    return list(map(label, found))


def _retype_constants(model: ir.Model, node: ir.Node) -> bool:
    if not {_INT32, _INT64} <= {value.dtype for value in node.inputs if value is not None}:
        return False
    for operands in of_one_type(node):
        if {value.dtype for value in operands.values()} != {_INT32, _INT64}:
            continue
        computed = {value.dtype for value in operands.values() if not is_constant(value)}
        dtype = _INT32 if computed == {_INT32} else _INT64
        others = {at: value for at, value in operands.items() if value.dtype != dtype}
        if all(is_constant(v) and within(bounds(v), type_bounds(dtype)) for v in others.values()):
            for position, value in others.items():
                cast = _add_before(model, node, "Cast", [value], ir.AttrInt64("to", dtype))
                node.replace_input_with(position, cast)
            return True
    return False


def _has_channel_slopes(node: ir.Node) -> bool:
    if operator(node) != "PRelu":
        return False
    x, slope = (dims(value) or () for value in node.inputs[:2])
    fits_channels = len(x) > 2 and slope == x[1:2] and slope[0] not in (None, 1)
    return fits_channels and x[-1] not in (None, slope[0])


def _add_before(
    model: ir.Model, node: ir.Node, op_type: str, inputs: list[ir.Value | None], *settings: ir.Attr
) -> ir.Value:
    names, stem = names_of(model), f"{label(node)}/{op_type}"
    result = ir.Value(name=names.values.fresh(stem))
    node.prepend(
        ir.Node("", op_type, inputs, settings, outputs=[result], name=names.nodes.fresh(stem))
    )
    return result
