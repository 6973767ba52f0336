import onnx_ir as ir

from onnxfix.graph import Builder, Expr
from onnxfix.rewrite import Context, Lowering
from onnxfix.targets.limits.selection import sizes_from_data


class DeferSize(Lowering):
    """Make the engine compute a size that follows from a float or bool input.

    TensorRT-RTX traces each size back to the inputs, and if it reaches one with a static shape,
    wants that input to be an integer shape tensor. Speech models meet this when a speed setting
    scales the length of the audio. A CumSum over an axis of length 1 changes no value and ends the
    trace, so the size is computed on the GPU like any other that depends on the data.
    """

    name = "defer-size"
    limits = ("size-from-data",)
    example = """
        g (float[N] x, float speed) => (int64[K] y, float[N] lengths)
        <int64 zero = {0}, int64 one = {1}> {
            scaled = Mul(x, speed)
            lengths = Abs(scaled)
            frames = Ceil(lengths)
            total = ReduceSum<keepdims=0>(frames)
            count = Cast<to=7>(total)
            y = Range(zero, count, one)
        }"""
    near_miss = example.replace("Mul(x, speed)", "Mul(x, x)")

    def fix(self, node: ir.Node, op: Builder, context: Context) -> dict[ir.Value, Expr]:
        # One at a time, because each replacement must sit in the graph that makes its size.
        size = sizes_from_data(node)[0]
        return {size: op.CumSum(op(size).unsqueeze(0), 0).squeeze(0)}
