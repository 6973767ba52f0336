import onnx_ir as ir

from onnxfix.graph import Builder, Expr, attribute
from onnxfix.rewrite import Context, Lowering


class LowerShapeRange(Lowering):
    """Write a Shape with start or end as the whole shape and a Slice.

    TensorRT 8.5 and 8.6 ignore both attributes and return every size. torch's dynamo exporter
    reads each dynamic size this way, so its models crash the builder or get wrong shapes.
    """

    name = "lower-shape-range"
    limits = ("shape-range",)
    example = """
        g (float[N,3,4] x) => (float[N,12] y) <int64[1] rest = {12}> {
            batch = Shape<end=1>(x)
            shape = Concat<axis=0>(batch, rest)
            y = Reshape(x, shape)
        }
    """
    near_miss = "g (float[N,3] x) => (int64[2] y) { y = Shape<start=0>(x) }"

    def fix(self, node: ir.Node, op: Builder, context: Context) -> Expr:
        return op.Shape(op.input(0)).slice(0, attribute(node, "start"), attribute(node, "end"))
