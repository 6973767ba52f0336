import onnx_ir as ir

from onnxfix.graph import Builder, Expr
from onnxfix.rewrite import Context, Lowering, Stage
from onnxfix.targets.limit import violations
from onnxfix.targets.limits.fusion import (
    MISFUSED,
    POINTWISE_PAIR,
    between_pointwise_convolutions,
)

from .._lib.barrier import scattered


class SplitFusion(Lowering):
    """Put a barrier into a group of nodes that TensorRT is known to fuse wrongly.

    TensorRT 8.5 and 8.6 mix up the heads of two linear layers whose reshaped results meet, as in
    graph attention. 11 and RTX misread a transposed input of 16-bit attention. RTX 1.4 crashes on
    a batch of one-head attention that is added straight to a residual. It also merges two 1 x 1
    convolutions of 256 channels or more in FP16, as at the end of EfficientNet, which takes up to
    a minute and spoils their weights. In FP32, the sum of two 1 x 1 convolutions in ResNet-50's
    first block changes from run to run. The barrier is that of --barrier, at the same cost.
    """

    name = "split-fusion"
    stage = Stage.PROTECT
    limits = tuple(MISFUSED)
    example = """
        g (float16[4,16,32] q, float16[4,32,16] k, float16[16,4,32] v) => (float16[4,16,32] y) {
            heads = Transpose<perm=[1,0,2]>(v)
            scores = MatMul(q, k)
            weights = Softmax(scores)
            y = MatMul(weights, heads)
        }
    """
    near_miss = example.replace("float16", "float")

    def detect(self, node: ir.Node, context: Context) -> str | None:
        if _will_be_merged(node, context):
            return f"{context.target} {POINTWISE_PAIR.reason}"
        return super().detect(node, context)

    def fix(self, node: ir.Node, op: Builder, context: Context) -> dict[ir.Value, Expr]:
        names = (limit.name for limit in violations(node, context.target))
        found = (MISFUSED[name](node) for name in names if name in MISFUSED)
        value = _will_be_merged(node, context) or next(found)
        assert value is not None
        return {value: scattered(op(value))}


def _will_be_merged(node: ir.Node, context: Context) -> ir.Value | None:
    """The rules run before --precision converts the model."""
    is_due = context.settings.precision == "fp16" and node.op_type == "Conv"
    if is_due and context.target.includes(POINTWISE_PAIR.releases):
        return between_pointwise_convolutions(node)
    return None
