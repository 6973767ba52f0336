import onnx_ir as ir

from onnxfix.graph import Builder, Expr
from onnxfix.rewrite import Context, Lowering, Stage
from onnxfix.targets.limit import violations
from onnxfix.targets.limits.fusion import MISFUSED

from .._lib.barrier import scattered


class SplitFusion(Lowering):
    """Put a barrier into a group of nodes that TensorRT is known to fuse wrongly.

    TensorRT 8.5 and 8.6 mix up the heads of two linear layers whose reshaped results meet, as in
    graph attention. 11 and RTX misread a transposed input of 16-bit attention. RTX 1.4 crashes on
    a batch of one-head attention that is added straight to a residual. The barrier is that of
    --barrier, at the same cost.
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

    def fix(self, node: ir.Node, op: Builder, context: Context) -> dict[ir.Value, Expr]:
        names = (limit.name for limit in violations(node, context.target))
        value = next(MISFUSED[name](node) for name in names if name in MISFUSED)
        assert value is not None
        return {value: scattered(op(value))}
