import onnx_ir as ir

from onnxfix.errors import Declined
from onnxfix.graph import Builder, Expr
from onnxfix.rewrite import Context, Lowering

from .._lib import iota, widened

MAX_SIZE = 32


class LowerDet(Lowering):
    """Compute Det by Gaussian elimination with partial pivoting.

    No TensorRT has Det. The elimination is unrolled, about 20 nodes for each row, so the matrices
    must have a static size of at most 32 x 32. The batch may be dynamic. Half precision is
    computed in float32, and no MatMul is used, so TF32 does not affect the result.
    """

    name = "lower-det"
    operators = ("Det",)
    example = "g (float[N,3,3] x) => (float[N] y) { y = Det(x) }"

    def fix(self, node: ir.Node, op: Builder, context: Context) -> Expr:
        x = op.input(0)
        size = x.shape[-1] or x.shape[-2]
        if size is None:
            raise Declined(
                "the size of the matrix is dynamic. Export the model with a fixed size, compute "
                "the determinant outside the engine, or write a TensorRT plugin"
            )
        if size > MAX_SIZE:
            raise Declined(
                f"the matrix is larger than {MAX_SIZE} x {MAX_SIZE}. Compute the determinant "
                "outside the engine, or write a TensorRT plugin"
            )
        if size == 0:
            return op.ReduceSum(x, axes=[-2, -1], keepdims=0) + 1
        matrix, factors = widened(x), []
        for rows in range(size, 1, -1):
            factor, matrix = _eliminate_first_column(matrix, rows)
            factors.append(factor)
        for factor in factors:
            matrix *= factor
        return matrix.squeeze(-2, -1).cast(x.dtype)


def _eliminate_first_column(matrix: Expr, rows: int) -> tuple[Expr, Expr]:
    """The pivot, signed for the swap that brought it to the top, and the matrix that remains."""
    op = matrix.op
    best = op.ArgMax(abs(matrix.slice(-1, 0, 1)), axis=matrix.rank - 2)
    is_best = op.Equal(iota(op, rows).unsqueeze(1), best)
    pivot_row = op.ReduceSum(op.Where(is_best, matrix, 0), axes=[-2])
    others = op.Where(is_best, matrix.slice(-2, 0, 1), matrix).slice(-2, 1, None)
    pivot = pivot_row.slice(-1, 0, 1)
    multiples = others.slice(-1, 0, 1) / op.Where(op.Equal(pivot, 0), 1, pivot)
    remaining = others.slice(-1, 1, None) - multiples * pivot_row.slice(-1, 1, None)
    return op.Where(op.Equal(best, 0), pivot, -pivot), remaining
