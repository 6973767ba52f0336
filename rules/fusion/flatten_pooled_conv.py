import onnx_ir as ir

from onnxfix.graph import Builder, Expr, stored
from onnxfix.rewrite import Context, Lowering, Stage
from onnxfix.targets.limits.fusion import POOLED_CONVOLUTION, is_pooled_head


class FlattenPooledConv(Lowering):
    """Write a wide 1 x 1 convolution of a pooled tensor as the Gemm that it is.

    tf2onnx's MobileNetV3 ends with two, and a hard swish in parts between them. In FP16 and for a
    fixed batch of more than one, TensorRT-RTX 1.4 fuses the first with that activation, and returns
    garbage. 1.7 plans the same kernel.
    """

    name = "flatten-pooled-conv"
    stage = Stage.PROTECT
    limits = (POOLED_CONVOLUTION.name,)
    example = """
        g (float16[4,256,1,1] x) => (float16[4,256,1,1] y)
        <float[2,2,1,1] seed = {0.01, -0.02, 0.03, 0.005}, int64[4] times = {128, 128, 1, 1}> {
            tiled = Tile(seed, times)
            w = Cast<to=10>(tiled)
            filtered = Conv(x, w)
            active = HardSwish(filtered)
            y = Conv(active, w)
        }
    """
    near_miss = example.replace("4,256,1,1", "4,256,2,2")

    def detect(self, node: ir.Node, context: Context) -> str | None:
        """The rules run before --precision converts the model."""
        is_due = context.settings.precision == "fp16" and is_pooled_head(node)
        if is_due and context.target.includes(POOLED_CONVOLUTION.releases):
            return f"{context.target} {POOLED_CONVOLUTION.reason}"
        return super().detect(node, context)

    def fix(self, node: ir.Node, op: Builder, context: Context) -> Expr:
        x, w = op.input(0), op.input(1)
        spatial = range(2, x.rank)
        matrix = w.squeeze(*spatial)
        matrix = op.constant(matrix.numpy()) if stored(w.value) is not None else matrix
        y = op.Gemm(x.squeeze(*spatial), matrix, op.optional_input(2), transB=1)
        return y.unsqueeze(*spatial)
