import onnx_ir as ir

from onnxfix.graph import Builder, Expr
from onnxfix.rewrite import Context, Lowering

_FLOAT, _INT64 = ir.DataType.FLOAT, ir.DataType.INT64


class LowerRange(Lowering):
    """Pass the length of a Range through a TopK, when it is computed from floating-point data.

    TensorRT-RTX sizes a tensor from data only if the number comes out of a TopK or a Loop. A TopK
    of one element changes nothing, and the Range becomes `start + delta * Range(length)`. The
    length may be up to 2^24.
    """

    name = "lower-range"
    limits = ("range-of-data",)
    example = """
        g (float start) => (float[N] y) <float limit = {5}, float delta = {0.5}> {
            y = Range(start, limit, delta)
        }
    """
    near_miss = """
        g (int64 start) => (int64[N] y) <int64 limit = {5}, int64 delta = {1}> {
            y = Range(start, limit, delta)
        }
    """

    def fix(self, node: ir.Node, op: Builder, context: Context) -> Expr:
        dtype = op.input("start").dtype
        is_float = dtype.is_floating_point()
        wide = (_FLOAT if dtype.bitwidth < 32 else dtype) if is_float else _INT64
        start, limit, delta = (op.input(position).cast(wide) for position in range(3))
        if is_float:
            length = op.Ceil((limit - start) / delta)
        else:
            length = (limit - start + delta - op.Sign(delta)) / delta
        length = op.Relu(length.cast(_FLOAT)).reshape(1)
        passed, _ = op.call("TopK", length, [1], outputs=2)
        steps = op.Range(0, passed.cast(_INT64).squeeze(0), 1)
        return (steps.cast(wide) * delta + start).cast(dtype)
