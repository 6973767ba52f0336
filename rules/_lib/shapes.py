"""What is proved of two tensors' shapes. A name such as "?" proves nothing."""

import onnx_ir as ir

from onnxfix.graph.dimensions import equal, sizes_of


def starts_with(x: ir.Value, leading: ir.Value) -> bool:
    """Whether the first sizes of `x` are those of `leading`."""
    whole, part = sizes_of(x), sizes_of(leading)
    if whole is None or part is None or len(part) > len(whole):
        return False
    return all(map(equal, part, whole))


def same_shape(a: ir.Value, b: ir.Value) -> bool:
    return starts_with(a, b) and starts_with(b, a)
