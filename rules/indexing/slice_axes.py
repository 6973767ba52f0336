import onnx_ir as ir

from onnxfix.graph import Builder, Expr
from onnxfix.rewrite import Context, Lowering


class SliceAxes(Lowering):
    """Write out the axes of a Slice that omits them.

    They default to the first few axes, one for each start. TensorRT takes the default to be all
    the axes, and then finds too few starts.
    """

    name = "slice-axes"
    limits = ("slice-default-axes",)
    example = """
        g (float[4,3] x) => (float[2,3] y) <int64[1] starts = {0}, int64[1] ends = {2}> {
            y = Slice(x, starts, ends)
        }"""
    near_miss = example.replace("[4,3]", "[4]").replace("[2,3]", "[2]")

    def fix(self, node: ir.Node, op: Builder, context: Context) -> list[Expr]:
        starts = op.input(1)
        axes = op.constant(range(starts.static_dim(0)), starts.dtype)
        return op.again(op.input(0), starts, op.input(2), axes)
