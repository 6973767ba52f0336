"""Turning every DOUBLE in a model into FLOAT, as TensorRT's parser does."""

import numpy as np
import onnx_ir as ir

from onnxfix.graph import all_values, label, walk
from onnxfix.graph.proto.serialize import DECLARED
from onnxfix.rewrite import Declined
from onnxfix.targets.element_types import T

_TYPE_ATTRIBUTES = ("dtype", "output_datatype", "softmax_precision", "stash_type", "to")
_LARGEST = float(np.finfo(np.float32).max)


def doubles_to_floats(model: ir.Model) -> None:
    for node in walk(model.graph):
        values = (*node.inputs, *node.outputs)
        if node.op_type == "BitCast" and any(v and v.dtype == T.DOUBLE for v in values):
            raise Declined(f"BitCast node {label(node)!r} needs all 64 bits")
    for node in walk(model.graph):
        for name, attr in list(node.attributes.items()):
            if attr.type == ir.AttributeType.TENSOR and attr.value.dtype == T.DOUBLE:
                node.attributes[name] = ir.AttrTensor(name, _as_float(attr.value))
            elif name in _TYPE_ATTRIBUTES and not node.domain and attr.value == T.DOUBLE:
                node.attributes[name] = ir.AttrInt64(name, T.FLOAT)
    for value in all_values(model.graph):
        if value.dtype == T.DOUBLE:
            value.dtype = T.FLOAT
            _, declared_shape = value.meta.get(DECLARED, (None, None))
            value.meta.clear()  # it holds contents that were computed as DOUBLE
            if declared_shape is not None:
                value.meta[DECLARED] = value.type, declared_shape
        if value.const_value is not None and value.const_value.dtype == T.DOUBLE:
            value.const_value = _as_float(value.const_value)


def _as_float(tensor: ir.TensorProtocol) -> ir.TensorProtocol:
    array = tensor.numpy()
    clamped = np.where(np.isfinite(array), np.clip(array, -_LARGEST, _LARGEST), array)
    return ir.Tensor(clamped.astype(np.float32), name=tensor.name)
