"""Which element types each release takes: on inputs and outputs, inside, and per operator.

Sources: builds with TensorRT-RTX 1.4 and 1.7; for classic releases, onnx-tensorrt's type checks
(8.5, 8.6, 10.1) and its docs/operators.md (10.15).
"""

import onnx_ir as ir

from onnxfix.targets.capabilities import NO_INT8_BINDING

T = ir.DataType

FLOATS = frozenset({T.FLOAT, T.FLOAT16, T.BFLOAT16, T.DOUBLE})
INTEGERS = frozenset({T.INT32, T.INT64})
ABSENT = frozenset({T.INT16, T.UINT16, T.UINT32, T.UINT64})
"""No release has these."""
PACKED = frozenset(dtype for dtype in T if dtype.name.startswith("FLOAT8")) | {
    T.FLOAT4E2M1,
    T.INT4,
    T.UINT4,
    T.INT2,
    T.UINT2,
}
"""At most QuantizeLinear and DequantizeLinear take these."""

NO_BINDING = {
    **dict.fromkeys((*ABSENT, T.UINT4, T.INT2, T.UINT2, T.COMPLEX64, T.COMPLEX128), "all"),
    **dict.fromkeys((T.FLOAT8E4M3FNUZ, T.FLOAT8E5M2, T.FLOAT8E5M2FNUZ), "all"),
    **dict.fromkeys((T.BFLOAT16, T.FLOAT8E4M3FN, T.INT4, T.FLOAT4E2M1), "8.5-8.6"),
    T.INT8: NO_INT8_BINDING,
}
"""The releases whose engines cannot have an input or output of each type."""

SAMPLING = ("GridSample", "Upsample")
WITHOUT_BFLOAT16 = ("ConvTranspose", "GRU", "HardSwish", "Mish")

REFUSED_OPERANDS = (
    ("all", INTEGERS, "Einsum MatMul ReduceL2", "8.5, rtx-1.7"),
    ("all", INTEGERS, "Erf Gemm PRelu ReduceLogSum ReduceLogSumExp", "rtx-1.7"),
    ("all", {T.BOOL}, "DepthToSpace SpaceToDepth", "rtx-1.7"),
    ("all", {T.BOOL, *INTEGERS}, " ".join(SAMPLING), "rtx-1.7"),
    ("all", {T.INT32}, "Relu", "8.5, rtx-1.7"),
    ("10+, rtx", {T.BFLOAT16}, " ".join(WITHOUT_BFLOAT16), "rtx-1.7"),
    ("8.5-8.6", {T.INT64}, "Relu", ""),
    ("8.5-8.6", INTEGERS, "Sign", "8.5"),
    ("8.5-8.6", {T.BOOL}, "Pad", "8.5"),
    ("8.5", INTEGERS, "ArgMax ArgMin", "8.5"),
)
"""Releases, types, the operators that refuse them as their first input, and where that was run.

Resize and the reductions of BOOL are with their own families in `limits/`.
"""

MAX_RANK = 8
