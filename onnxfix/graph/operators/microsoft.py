"""Types and shapes for onnxruntime's own operators, and for tf2onnx's Erfc.

onnx knows nothing of them, so without this everything after one would be unknown.
"""

from collections.abc import Iterator
from typing import Literal, NamedTuple

import onnx_ir as ir

from onnxfix.graph.dimensions import proved_shape
from onnxfix.graph.labels import operator
from onnxfix.graph.schemas import named_input


class _Result(NamedTuple):
    shape: Literal["same", "new last axis", "extra axis", "unknown"]
    """Compared with the first input's."""
    typed_like: int = 0
    """The position of an input that has its type."""
    outputs: tuple[int, ...] = (0,)


def _each(op_types: str, result: _Result) -> dict[str, _Result]:
    return {f"com.microsoft.{op_type}": result for op_type in op_types.split()}


LIKE_INPUT = {
    "Erfc": _Result("same"),
    "SimplifiedLayerNormalization": _Result("same", typed_like=1),
    **_each("Gelu BiasGelu FastGelu QuickGelu RotaryEmbedding Inverse", _Result("same")),
    **_each("SkipLayerNormalization SkipSimplifiedLayerNormalization", _Result("same", 0, (0, 3))),
    **_each("Attention GroupQueryAttention MatMulNBits", _Result("new last axis")),
    **_each("MultiHeadAttention", _Result("new last axis")),
    **_each("QAttention", _Result("new last axis", typed_like=2)),
    **_each("EmbedLayerNormalization", _Result("extra axis", 2, (0, 2))),
    **_each("QEmbedLayerNormalization", _Result("extra axis", typed_like=8)),
    **_each("FusedConv FusedGemm FusedMatMul TransposeMatMul", _Result("unknown")),
    **_each("DynamicQuantizeMatMul", _Result("unknown")),
    **_each("MatMulIntegerToFloat GatherBlockQuantized", _Result("unknown", typed_like=2)),
}


def outputs_like_input(
    node: ir.Node,
) -> Iterator[tuple[ir.Value, ir.TypeProtocol | None, ir.Shape | None]]:
    result = LIKE_INPUT[operator(node)]
    first, typed = named_input(node, 0), named_input(node, result.typed_like)
    if first is None or typed is None:
        return
    shape = None if result.shape == "unknown" else proved_shape(first)
    if shape is not None and result.shape == "new last axis":
        # A query that is packed with the key and the value has two more axes than the result.
        shape = ir.Shape([*shape[: 2 if node.op_type.endswith("Attention") else -1], None])
    elif shape is not None and result.shape == "extra axis":
        shape = ir.Shape([*shape, None])
    for position, output in enumerate(node.outputs):
        if position in result.outputs:
            yield output, typed.type, shape
