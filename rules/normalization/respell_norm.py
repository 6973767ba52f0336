import onnx_ir as ir

from onnxfix.graph import Builder, Expr, attribute
from onnxfix.rewrite import Context, NodeRule, Replacement, Stage

from .._lib import in_float
from ._algebra import Norm, find_norm
from ._fuse import faces_weak_typing
from ._moments import Moments, rms_normalized

_OPERATORS = ("LpNormalization", "MeanVarianceNormalization", "RMSNormalization")
_MVN_EPSILON = 1e-9
# The root of the smallest float32. It only keeps a row of zeros from being divided by zero.
_SMALLEST_LENGTH = 2.0**-75


class RespellNorm(NodeRule):
    """Write a norm in the plain form that scale-norm can protect from `trtexec --fp16`.

    RMSNormalization, LpNormalization and MeanVarianceNormalization look like native layers, but the
    parser spells them out, with squares that overflow FP16. Keras takes the variance as the mean
    square less the squared mean, which cancels in FP16; the rewrite subtracts the mean first.
    """

    name = "respell-norm"
    stage = Stage.PROTECT
    severity = "warning"
    operators = (*_OPERATORS, "Sqrt", "Pow", "BatchNormalization")
    example = "g (float[N,4] x) => (float[N,4] y) { y = LpNormalization(x) }"
    near_miss = example.replace("LpNormalization", "LpNormalization<p=1>")

    def detect(self, node: ir.Node, context: Context) -> str | None:
        if context.target.assumed or not faces_weak_typing(context):
            return None
        if node.op_type in _OPERATORS:
            squares = attribute(node, "p", 2) == 2 and node.outputs[0].dtype != ir.DataType.DOUBLE
            return f"{node.op_type} overflows under `trtexec --fp16`" if squares else None
        norm = find_norm(node)
        if norm is None or not norm.subtracts_moments or norm.x.dtype == ir.DataType.DOUBLE:
            return None
        return "a variance by subtraction cancels under `trtexec --fp16`"

    def fix(self, node: ir.Node, op: Builder, context: Context) -> Replacement:
        x = op.input(0)
        match node.op_type:
            case "RMSNormalization":
                return rms_normalized(node, op)
            case "LpNormalization":
                wide = in_float(x)
                length = op.ReduceL2(wide, axes=[attribute(node, "axis")])
                return (wide / op.Max(length, _SMALLEST_LENGTH)).cast(x.dtype)
            case "MeanVarianceNormalization":
                moments = Moments.of(x, attribute(node, "axes"))
                return (moments.centred / (op.Sqrt(moments.variance) + _MVN_EPSILON)).cast(x.dtype)
        norm = find_norm(node)
        assert norm is not None
        return {norm.result: _in_two_passes(norm, op)}


def _in_two_passes(norm: Norm, op: Builder) -> Expr:
    y = Moments.of(op(norm.x), norm.axes).normalized(norm.epsilon)
    y = y * norm.scale if (norm.scale != 1).any() else y
    return (y + norm.bias if norm.bias.any() else y).cast(op(norm.result).dtype)
