"""Converts every float to 16 bits, with no thought for its range. For simulation only."""

import numpy as np
import onnx_ir as ir

from onnxfix.graph import Array, all_values, named_input, stored, walk
from onnxfix.graph.proto.weights import derived, replace_tensors

_FLOAT = ir.DataType.FLOAT


def convert_naively(model: ir.Model, dtype: ir.DataType) -> None:
    """Rounds the weights and labels the tensors. `simulate` then rounds what is so labelled."""
    # ONNX has a Resize's scales in FP32 only, so no converter narrows them.
    scales = {named_input(node, "scales") for node in walk(model.graph)} - {None}
    exempt = [stored(value) for value in scales if value is not None]

    def rounded(array: Array) -> Array:
        with np.errstate(over="ignore"):
            return array.astype(dtype.numpy()).astype(np.float32)

    def converted(tensor: ir.TensorProtocol) -> ir.TensorProtocol:
        keeps = tensor.dtype != _FLOAT or any(tensor is other for other in exempt)
        return tensor if keeps else derived(tensor, _FLOAT, rounded)

    replace_tensors(model, converted)
    for value in all_values(model.graph):
        if value.type == ir.TensorType(_FLOAT) and value not in scales:
            value.type = ir.TensorType(dtype)
