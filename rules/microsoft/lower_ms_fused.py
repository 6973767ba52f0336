from typing import Any

import onnx_ir as ir

from onnxfix.graph import Builder, Expr, attribute, attributes
from onnxfix.rewrite import Context, Declined

from ._common import MicrosoftLowering, microsoft, with_header

# Each activation's settings, in the order of FusedConv's activation_params.
_ACTIVATIONS = {
    **dict.fromkeys(("Relu", "Sigmoid", "Tanh", "Softplus", "Softsign"), ()),
    **dict.fromkeys(("LeakyRelu", "Elu", "ThresholdedRelu"), ("alpha",)),
    "HardSigmoid": ("alpha", "beta"),
    "Selu": ("alpha", "gamma"),
    "Clip": ("min", "max"),
}


class LowerMsFused(MicrosoftLowering):
    """Take apart onnxruntime's FusedConv, FusedGemm, FusedMatMul and TransposeMatMul.

    onnxruntime's optimiser folds activations, transposes and scales into operators of its own.
    TensorRT does not know them, and does its own fusion of the standard operators.
    """

    name = "lower-ms-fused"
    operators = microsoft("FusedConv", "FusedGemm", "FusedMatMul", "TransposeMatMul")
    example = with_header("""
        g (float[2,3] a, float[4,3] b) => (float[2,4] y) {
            y = com.microsoft.FusedMatMul<transB=1, alpha=0.5>(a, b)
        }
    """)

    def fix(self, node: ir.Node, op: Builder, context: Context) -> Expr:
        if node.op_type.endswith("MatMul"):
            y, alpha = _operand(op, 0, "A") @ _operand(op, 1, "B"), attribute(node, "alpha", 1)
            return y if alpha == 1 else y * alpha
        settings = {k: v for k, v in attributes(node).items() if not k.startswith("activation")}
        (y,) = op.call(node.op_type.removeprefix("Fused"), *node.inputs[:3], **settings)
        if (residual := op.optional_input(3)) is not None:
            y = y + residual
        return _activated(y, node)


def _operand(op: Builder, position: int, letter: str) -> Expr:
    x = op.input(position)
    batch, last = (attribute(op.node, f"{name}{letter}") for name in ("transBatch", "trans"))
    if not (batch or last) or x.rank == 1:
        return x
    if last and (op.input(0).rank, op.input(1).rank) == (2, 1):
        raise Declined("onnxruntime ignores transA for a matrix times a vector")
    perm = [*range(1, x.rank - 1), 0, x.rank - 1] if batch else list(range(x.rank))
    return x.transpose([*perm[:-2], perm[-1], perm[-2]] if last else perm)


def _activated(y: Expr, node: ir.Node) -> Expr:
    if not (activation := attribute(node, "activation")):
        return y
    if (names := _ACTIVATIONS.get(activation)) is None:
        raise Declined(f"its activation {activation!r} has no rewrite")
    settings: dict[str, Any] = {name: attribute(node, f"activation_{name}") for name in names}
    settings.update(zip(names, attribute(node, "activation_params", ()), strict=False))
    return y.op.call(activation, y, **settings)[0]
