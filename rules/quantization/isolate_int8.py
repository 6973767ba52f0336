import onnx_ir as ir

from onnxfix.graph import Builder, Expr
from onnxfix.rewrite import Context, Lowering, Stage

from .._lib import shaped_like


class IsolateInt8(Lowering):
    """Keep an INT8 input or output apart from layers that cannot run in INT8.

    TensorRT 8.5 moves a DequantizeLinear on an input, or a QuantizeLinear on an output, into the
    next layer. The builder then fails an assertion, or the layer saturates at 127. So does either
    node beside a Cast of integers, and a Cast to FP16 loses the scale. A TopK of single elements
    changes no value, and nothing is moved across it. It costs one more kernel. Convolutions and
    pooling stay in INT8.
    """

    name = "isolate-int8"
    stage = Stage.PROTECT
    limits = ("int8-edge",)
    example = """
        g (float[4,6] x) => (int32[4,6] y) <float s = {0.5}, int8 z = {0}> {
            q = QuantizeLinear(x, s, z)
            d = DequantizeLinear(q, s, z)
            y = Cast<to=6>(d)
        }
    """
    near_miss = example.replace("int32", "float").replace("Cast<to=6>", "Relu")

    def fix(self, node: ir.Node, op: Builder, context: Context) -> Expr | list[Expr]:
        if node.op_type == "QuantizeLinear":
            return op.again(_through_top_k(op.input(0)))
        return _through_top_k(op.again()[0])


def _through_top_k(x: Expr) -> Expr:
    same, _ = x.op.call("TopK", x.reshape(-1, 1), [1], axis=1, outputs=2)
    return shaped_like(same, x)
