import onnx_ir as ir

from onnxfix.graph import Builder, Expr, attribute
from onnxfix.rewrite import Context, Lowering

from .._lib import iota


class LowerTrilu(Lowering):
    """Write Trilu as a comparison of row and column numbers.

    TensorRT 8.5 has it only up to rank 3. Classic parsers make its zeros by multiplying the input
    by zero, which they cannot do for bool.
    """

    name = "lower-trilu"
    limits = ("trilu-operand",)
    example = "g (float[2,2,4,N] x) => (float[2,2,4,N] y) { y = Trilu<upper=0>(x) }"
    near_miss = "g (int32[2,4,N] x) => (int32[2,4,N] y) { y = Trilu<upper=0>(x) }"

    def fix(self, node: ir.Node, op: Builder, context: Context) -> Expr:
        x, diagonal = op.input(0), op.optional_input(1)
        offset = iota(op, x.dim(-1)) - iota(op, x.dim(-2)).unsqueeze(1)
        edge = 0 if diagonal is None else diagonal
        dropped = offset < edge if attribute(node, "upper") else offset > edge
        return x & ~dropped if x.dtype == ir.DataType.BOOL else op.Where(dropped, 0, x)
