import onnx_ir as ir

from onnxfix.graph import Builder, Expr
from onnxfix.rewrite import Context, Lowering
from onnxfix.targets.limits.fusion import conv_and_offset


class UnfuseConvOffset(Lowering):
    """Write `conv + c` as `c - (-conv)` after a 1-D convolution.

    TensorRT-RTX takes a scalar that is added to a 1-D Conv for its bias, gives the bias the wrong
    rank, and fails with "nbdims_bias == 4 || nbdims_bias == 5". WaveNet blocks meet this when they
    add `zeros_like(x)` in place of a speaker embedding. The new form gives the same bits.
    """

    name = "unfuse-conv-offset"
    limits = ("conv1d-scalar-offset",)
    example = """
        g (float[1,2,N] x) => (float[1,2,N] y) <float[2,2,1] w = {1, 2, 3, 4}, float c = {1}> {
            conv = Conv(x, w)
            y = Add(conv, c)
        }"""
    near_miss = example.replace("float c = {1}", "float[2,1] c = {1, 2}")

    def fix(self, node: ir.Node, op: Builder, context: Context) -> Expr:
        operands = conv_and_offset(node)
        assert operands is not None
        conv, offset = map(op, operands)
        return (offset if node.op_type == "Add" else -offset) - (-conv)
