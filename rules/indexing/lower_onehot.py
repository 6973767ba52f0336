import onnx_ir as ir

from onnxfix.graph import Builder, Expr, attribute, scalar
from onnxfix.rewrite import Context, Lowering

from .._lib import INT64, along, from_start, iota


class LowerOneHot(Lowering):
    """Replace OneHot with a comparison of each position against the index.

    TensorRT needs the depth to be a constant. Older releases also cannot compute a shape with
    OneHot, which is how PyTorch exports `repeat_interleave`.
    """

    name = "lower-onehot"
    limits = ("onehot-dynamic-depth", "onehot-as-shape")
    example = """
        g (float[80,5] x) => (float[80,K] y) <float[2] values = {0, 1}, int64 one = {1}> {
            labels = ArgMax<axis=1, keepdims=0>(x)
            highest = ReduceMax<keepdims=0>(labels)
            depth = Add(highest, one)
            y = OneHot(labels, depth, values)
        }"""
    near_miss = example.replace("Add(highest, one)", "Constant<value_int=5>()")

    def fix(self, node: ir.Node, op: Builder, context: Context) -> Expr:
        indices, given, values = op.input(0).cast(INT64), op.input(1), op.input(2)
        known = scalar(given.value)
        depth = given.cast(INT64).reshape() if known is None else int(known)
        axis = attribute(node, "axis") % (indices.rank + 1)
        positions = along(iota(op, depth), axis, indices.rank + 1)
        is_hot = op.Equal(from_start(indices, depth).unsqueeze(axis), positions)
        return op.Gather(values, is_hot.cast(INT64))
