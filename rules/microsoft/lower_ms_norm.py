import onnx_ir as ir

from onnxfix.graph import Builder, Expr, attribute, is_used
from onnxfix.rewrite import Context
from onnxfix.targets.limit import MISSING_OPERATOR
from onnxfix.targets.releases import NEWEST_RTX

from .._lib import FLOAT, in_float
from ._common import MicrosoftLowering, decline_unknown_parts, microsoft, with_header


class LowerMsNorm(MicrosoftLowering):
    """Rewrite onnxruntime's Skip and Simplified layer normalisations.

    SkipLayerNormalization becomes Add and LayerNormalization. The Simplified ones are RMS
    normalisation, which is written out with its statistics in float32. TensorRT-RTX parses those
    two itself, rightly from 1.5. There they stay, unless they output statistics or broadcast the
    skip input.
    """

    name = "lower-ms-norm"
    operators = (
        "SimplifiedLayerNormalization",
        *microsoft("SkipLayerNormalization", "SkipSimplifiedLayerNormalization"),
    )
    limits = (
        MISSING_OPERATOR,
        "microsoft-norm-statistics",
        "microsoft-norm-mean",
        "microsoft-norm-broadcast",
    )
    example = with_header("""
        g (float[1,2,4] x, float[1,2,4] s) => (float[1,2,4] y) <float[4] w = {1, 2, 0.5, -1}> {
            y = com.microsoft.SkipLayerNormalization(x, s, w)
        }
    """)
    near_miss_target = NEWEST_RTX
    near_miss = example.replace("SkipLayer", "SkipSimplifiedLayer")

    def fix(self, node: ir.Node, op: Builder, context: Context) -> list[Expr | None]:
        if node.op_type == "SimplifiedLayerNormalization":
            x, axis = op.input(0), attribute(node, "axis", -1)
            axes = range(axis if axis < 0 else axis - x.rank, 0)
            return [*_rms_norm(x, op.input(1), list(axes), attribute(node, "epsilon", 1e-5))]
        is_rms = node.op_type == "SkipSimplifiedLayerNormalization"
        decline_unknown_parts(op, 4 if is_rms else 5, "epsilon")
        total, scale = op.input(0) + op.input(1), op.input(2)
        if (bias := op.optional_input(3 if is_rms else 4)) is not None:
            total = total + bias
        epsilon = attribute(node, "epsilon", 1e-12)
        if is_rms:
            y, inverse = _rms_norm(total, scale, [-1], epsilon)
            return [y, None, inverse, total]
        y = op.LayerNormalization(total, scale, op.optional_input(3), epsilon=epsilon)
        if not any(map(is_used, node.outputs[1:3])):
            return [y, None, None, total]
        mean = op.ReduceMean(total.cast(FLOAT), axes=[-1])
        return [y, mean, 1 / _root_mean_square(total.cast(FLOAT) - mean, [-1], epsilon), total]


def _rms_norm(x: Expr, scale: Expr, axes: list[int], epsilon: float) -> tuple[Expr, Expr]:
    wide = in_float(x)
    root = _root_mean_square(wide, axes, epsilon)
    return (wide / root).cast(scale.dtype) * scale, (1 / root).cast(FLOAT)


def _root_mean_square(x: Expr, axes: list[int], epsilon: float) -> Expr:
    return x.op.Sqrt(x.op.ReduceMean(x * x, axes=axes) + epsilon)
