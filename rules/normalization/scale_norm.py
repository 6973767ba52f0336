import onnx_ir as ir

from onnxfix.graph import Builder, attribute, dims, is_constant
from onnxfix.graph.analysis.squares import is_scaled_by_its_peak, square_to_root, squared_operand
from onnxfix.rewrite import Context, Declined, NodeRule, Replacement, Stage

from ._algebra import find_norm
from ._fuse import faces_weak_typing, is_better_left
from ._scaling import SUMS_AND_MEANS, has_root, rescaled


class ScaleNorm(NodeRule):
    """Divide by the row's largest element before a variance, RMS or L2 norm squares it.

    `trtexec --fp16` on TensorRT 8.5 to 10 may run any layer of an FP32 model in FP16, and casts do
    not stop it. A square then overflows from 256 up, and the norm gives zeros. In units of the
    largest element no square is above 4, and small rows keep their digits too.

    The unit is a power of two, so it adds no rounding in FP32. Last bits may still change, as
    when a ReduceL2 is summed in another order. Where the original's squares overflowed FP32, the
    result may be the true norm instead of zeros. The cost is one more reduction for each norm.

    A norm that is fused into LayerNormalization needs none of this, nor does a model converted
    with --precision. For an assumed target only RMSNorm is rewritten.
    """

    name = "scale-norm"
    stage = Stage.PROTECT
    severity = "warning"
    operators = SUMS_AND_MEANS
    example = """
        g (float[N,4] x) => (float[N,4] y) <float epsilon = {1e-6}> {
            square = Mul(x, x)
            power = ReduceMean<axes=[-1]>(square)
            padded = Add(power, epsilon)
            rms = Sqrt(padded)
            y = Div(x, rms)
        }
    """
    near_miss = example.replace("Mul(x, x)", "Abs(x)")

    def detect(self, node: ir.Node, context: Context) -> str | None:
        region = square_to_root(node) if faces_weak_typing(context) else []
        if not has_root(region) or attribute(node, "p", 2) != 2:
            return None
        if any(member.outputs[0].dtype != ir.DataType.FLOAT for member in region):
            return None
        x = squared_operand(node)
        if is_constant(x) or is_scaled_by_its_peak(x) or 0 in (dims(x) or ()):
            return None
        return "a sum of squares overflows under `trtexec --fp16`"

    def fix(self, node: ir.Node, op: Builder, context: Context) -> Replacement:
        if context.target.assumed and not _is_rms_norm(node, context):
            raise Declined("the target is only assumed; name yours with --target")
        try:
            return rescaled(node, op)
        except Declined as reason:
            raise Declined(f"{reason}; use --precision fp16, which keeps it in FP32") from None


def _is_rms_norm(reduction: ir.Node, context: Context) -> bool:
    """The norms that the assumed target would have fused."""
    norms = map(find_norm, square_to_root(reduction))
    return any(norm and not norm.centred and not is_better_left(norm, context) for norm in norms)
