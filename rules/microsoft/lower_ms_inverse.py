import numpy as np
import onnx_ir as ir

from onnxfix.graph import Builder, Expr
from onnxfix.rewrite import Context, Declined

from .._lib import in_float
from ._common import MicrosoftLowering, microsoft, with_header

_LARGEST = 16
_OPTIONS = "invert it outside the engine, or provide a TensorRT plugin and pass --plugin Inverse"


class LowerMsInverse(MicrosoftLowering):
    """Invert small matrices by Gauss-Jordan elimination.

    torch.inverse is exported as onnxruntime's Inverse, which TensorRT lacks. The rewrite picks
    the largest pivot at each step, as onnxruntime does. It takes about 17 nodes a row, so the size
    must be static and at most 16. There may be any number of matrices.
    """

    name = "lower-ms-inverse"
    operators = microsoft("Inverse")
    example = with_header("g (float[3,3] x) => (float[3,3] y) { y = com.microsoft.Inverse(x) }")

    def fix(self, node: ir.Node, op: Builder, context: Context) -> Expr:
        x = op.input(0)
        if (size := x.shape[-1] or x.shape[-2]) is None:
            raise Declined(f"the matrix's size is dynamic; export it with a static one, {_OPTIONS}")
        if size > _LARGEST:
            raise Declined(f"the matrix has more than {_LARGEST} rows; {_OPTIONS}")
        wide = in_float(x)
        identity = op.Expand(op.constant(np.eye(size), wide.dtype), op.Shape(x))
        system = op.Concat(wide, identity, axis=-1)
        for column in range(size):
            system = _eliminate(system, column, size)
        return system.slice(-1, size, None).cast(x.dtype)


def _eliminate(system: Expr, column: int, size: int) -> Expr:
    op, rows = system.op, np.arange(size).reshape(size, 1)
    candidates = op.Where(rows >= column, abs(system.slice(-1, column, column + 1)), -1)
    is_pivot = op.Equal(op.ArgMax(candidates, axis=-2), rows)
    pivot = op.ReduceSum(op.Where(is_pivot, system, 0), axes=[-2])
    pivot = pivot / pivot.slice(-1, column, column + 1)
    swapped = op.Where(is_pivot, system.slice(-2, column, column + 1), system)
    return op.Where(rows == column, pivot, swapped - swapped.slice(-1, column, column + 1) * pivot)
