"""Keeps onnxruntime's integer products exact.

On an x86 processor without VNNI, it adds pairs of UINT8 x INT8 products in 16 bits, which
saturate. With 128 added to the weights and their zero point, they are UINT8 and mean the same.
"""

import numpy as np
import onnx_ir as ir

from onnxfix.graph import Builder, Expr, constant, named_input, operator, walk

_T = ir.DataType
_SHIFT = 128
# The positions of each operator's weights and their zero points.
_WEIGHTS = {
    "MatMulInteger": {1: 3},
    "QLinearConv": {3: 5},
    "QLinearMatMul": {3: 5},
    "com.microsoft.DynamicQuantizeLSTM": {1: 9, 2: 11},
    "com.microsoft.DynamicQuantizeMatMul": {1: 3},
    "com.microsoft.MatMulIntegerToFloat": {1: 5},
    "com.microsoft.QAttention": {1: 7},
    "com.microsoft.QGemm": {3: 5},
    "com.microsoft.QLinearConv": {3: 5},
}


def saturating_nodes(model: ir.Model) -> list[ir.Node]:
    return [node for node in walk(model.graph) if _may_saturate(node)]


def avoid_saturation(model: ir.Model) -> None:
    for node in saturating_nodes(model):
        op, places = Builder(model, node), _WEIGHTS[operator(node)]
        shifted = {at: _shifted(op, named_input(node, at)) for at in (*places, *places.values())}
        op.insert_before(node)
        node.resize_inputs(max(len(node.inputs), max(shifted) + 1))
        for position, value in shifted.items():
            node.replace_input_with(position, value.value)


def _may_saturate(node: ir.Node) -> bool:
    def is_signed(position: int) -> bool:
        return (value := named_input(node, position)) is not None and value.dtype == _T.INT8

    places = _WEIGHTS.get(operator(node))
    return places is not None and not is_signed(0) and all(map(is_signed, places))


def _shifted(op: Builder, value: ir.Value | None) -> Expr:
    array = np.zeros((), np.int8) if value is None else constant(value)
    if array is not None:
        return op.constant((array.astype(np.int16) + _SHIFT).astype(np.uint8))
    return (op(value).cast(_T.INT32) + _SHIFT).cast(_T.UINT8)
