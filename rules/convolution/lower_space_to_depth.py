import onnx_ir as ir

from onnxfix.graph import Builder, Expr, attribute
from onnxfix.rewrite import Context, Lowering

from .._lib import quotient


class LowerSpaceToDepth(Lowering):
    """Spell out a SpaceToDepth in CRD mode as reshapes and a transpose.

    TensorRT ignores the mode, which opset 28 added, and orders the channels as in DCR with no
    warning.
    """

    name = "lower-space-to-depth"
    limits = ("space-to-depth-mode",)
    example = """
        <ir_version: 10, opset_import: ["" : 28]>
        g (float[N,2,4,6] x) => (float[N,8,2,3] y) { y = SpaceToDepth<blocksize=2, mode="CRD">(x) }
    """
    near_miss = "g (float[N,2,4,6] x) => (float[N,8,2,3] y) { y = SpaceToDepth<blocksize=2>(x) }"

    def fix(self, node: ir.Node, op: Builder, context: Context) -> Expr:
        x, block = op.input(0), attribute(node, "blocksize")
        height, width = quotient(x.dim(2), block), quotient(x.dim(3), block)
        blocks = x.reshape(0, 0, height, block, width, block).transpose([0, 1, 3, 5, 2, 4])
        return blocks.reshape(0, x.dim(1) * block**2, height, width)
