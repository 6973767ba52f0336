"""The one form that TensorRT fuses nothing across."""

import onnx_ir as ir

from onnxfix.graph import Expr, dims
from onnxfix.targets.element_types import MAX_RANK

from .sizes import shaped_like


def scattered(x: Expr) -> Expr:
    """`x`, scattered over itself. It takes one more axis, so the highest rank is flattened."""
    if len(dims(x.value) or ()) >= MAX_RANK:
        return shaped_like(scattered(x.reshape(-1)), x)
    row = x.unsqueeze(0)
    return x.op.ScatterND(row, x.op.constant([[0]], ir.DataType.INT64), row).squeeze(0)
