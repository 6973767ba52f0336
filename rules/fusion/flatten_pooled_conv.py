import onnx_ir as ir

from onnxfix.graph import Builder, Expr, stored
from onnxfix.rewrite import Context, Lowering, Stage
from onnxfix.targets.limits.fusion import POOLED_CONVOLUTION, is_wide_on_one_position


class FlattenPooledConv(Lowering):
    """Write a wide 1 x 1 convolution of a pooled tensor as the Gemm that it is.

    In FP16 and for one batch size, TensorRT-RTX fuses such a convolution with its bias or its
    activation, and the result is garbage. MobileNetV3 ends with one.
    """

    name = "flatten-pooled-conv"
    stage = Stage.PROTECT
    limits = (POOLED_CONVOLUTION.name,)
    example = """
        g (float16[4,256,1,1] x) => (float16[4,256,1,1] y)
        <float[2,2,1,1] seed = {0.1, -0.2, 0.3, 0.05}, int64[4] times = {128, 128, 1, 1}> {
            tiled = Tile(seed, times)
            w = Cast<to=10>(tiled)
            filtered = Conv(x, w)
            y = HardSwish(filtered)
        }
    """
    near_miss = example.replace("4,256,1,1", "4,256,2,2")

    def detect(self, node: ir.Node, context: Context) -> str | None:
        """The rules run before --precision converts the model."""
        is_due = context.settings.precision == "fp16" and is_wide_on_one_position(node)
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
