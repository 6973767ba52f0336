import onnx_ir as ir

from onnxfix.graph import Builder, Expr, attribute
from onnxfix.rewrite import Context, Lowering

from .._lib import widened


class LowerLogSoftmax(Lowering):
    """Compute LogSoftmax without going through the probabilities.

    TensorRT takes the Log of a Softmax. A probability underflows to 0 once its logit is about 100
    below the largest (17 in FP16), and the engine then gives -inf where the answer is finite.
    The form `d - Log(Sum(Exp(d)))`, with `d = x - Max(x)`, has no such limit.
    """

    name = "lower-logsoftmax"
    limits = ("logsoftmax-underflow",)
    example = """
        g (float[2,8] x) => (float[2,8] y) <float gain = {100}> {
            logits = Mul(x, gain)
            y = LogSoftmax(logits)
        }"""
    near_miss = "g (float[2,0] x) => (float[2,0] y) { y = LogSoftmax(x) }"

    def fix(self, node: ir.Node, op: Builder, context: Context) -> Expr:
        x, axis = op.input(0), attribute(node, "axis")
        # Before opset 13, all the axes from `axis` on count as one.
        axes = [axis] if (node.version or 13) >= 13 else list(range(axis % x.rank, x.rank))
        logits = widened(x)
        shifted = logits - op.ReduceMax(logits, axes=axes)
        if x.dtype == ir.DataType.FLOAT16 and context.target.is_weakly_typed:
            return (shifted - _log_of_sum_in_fp16(shifted, axes)).cast(x.dtype)
        return (shifted - op.Log(op.ReduceSum(op.Exp(shifted), axes=axes))).cast(x.dtype)


def _log_of_sum_in_fp16(shifted: Expr, axes: list[int]) -> Expr:
    """The largest term is 1, and a build that ignores casts would lose the others beside it."""
    op, is_below = shifted.op, shifted < 0
    others = op.ReduceSum(op.Where(is_below, op.Exp(shifted), 0), axes=axes)
    ties = op.ReduceSum(op.Where(is_below, 0, op.Exp(shifted)), axes=axes) - 1
    rest = others + ties
    # log(1 + r) is 2 * atanh(z). The series is exact in FP32 for the small r that it is used on.
    z = rest / (rest + 2)
    series = 2 * z * (1 + z * z * (1 / 3 + z * z * (1 / 5 + z * z * (1 / 7))))
    return op.Where(rest < 0.25, series, op.Log(rest + 1))
