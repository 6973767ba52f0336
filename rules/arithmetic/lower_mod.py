import numpy as np
import onnx_ir as ir

from onnxfix.graph import Builder, Expr, attribute, constant
from onnxfix.graph.analysis.bounds import bounds
from onnxfix.rewrite import Context, Lowering


class LowerMod(Lowering):
    """Build a Mod that takes the divisor's sign, or divides by infinity, from a plain one.

    TensorRT has only fmod=1 for floats, and computes it as x - trunc(x / y) * y. That is NaN for
    an infinite divisor, where the result should be x. It also loses digits as the quotient grows,
    which this rewrite does not change. TensorRT 8.5 may round an integer Mod with fmod=0 to 24
    bits, so there it is built from an integer Div.
    """

    name = "lower-mod"
    limits = ("float-floor-mod", "mod-infinite-divisor", "integer-floor-mod")
    example = """
        g (float[2] x) => (float[2] y) <float[2] d = {0.75, inf}> { y = Mod<fmod=1>(x, d) }
    """
    near_miss = "g (float[2] x) => (float[2] y) <float d = {0.75}> { y = Mod<fmod=1>(x, d) }"

    def fix(self, node: ir.Node, op: Builder, context: Context) -> Expr:
        dtype = op.input(0).dtype
        if dtype.is_integer():
            return _floored_remainder(op.input(0), op.input(1))
        wide = dtype if dtype == ir.DataType.DOUBLE else ir.DataType.FLOAT
        x, y = op.input(0).cast(wide), op.input(1).cast(wide)
        rest = _truncated_remainder(x, y)
        if not attribute(node, "fmod"):
            signed_zero = op.Where(y < 0, op.constant(-0.0, wide), 0.0)
            rest = op.Where(op.Sign(rest) * op.Sign(y) < 0, rest + y, rest)
            rest = op.Where(op.Equal(rest, 0), signed_zero, rest)
        return rest.cast(dtype)


def _floored_remainder(x: Expr, y: Expr) -> Expr:
    op, rest = x.op, x - x / y * y
    if bounds(y.value)[0] > 0:
        return op.Where(rest < 0, rest + y, rest)
    return op.Where(((rest < 0) & (y > 0)) | ((rest > 0) & (y < 0)), rest + y, rest)


def _truncated_remainder(x: Expr, y: Expr) -> Expr:
    op, known = x.op, constant(y.value)
    if known is not None and not np.isinf(known).any():
        return op.Mod(x, y, fmod=1)
    infinite = op.Equal(abs(y), np.inf)
    rest = op.Mod(x, op.Where(infinite, 1, y), fmod=1)
    return op.Where(infinite & (abs(x) < np.inf), x, rest)
