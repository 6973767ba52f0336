import numpy as np
import onnx_ir as ir

from onnxfix.graph import Builder, Expr, is_used, named_input, scalar
from onnxfix.rewrite import Context, Declined, Lowering


class LowerDropout(Lowering):
    """Remove a Dropout that drops nothing, but is marked as training or has a mask.

    TensorRT refuses training mode even when the ratio is 0, and 8.5 loses the name of the input
    when there is a mask. A Dropout that does drop values is reported and left alone: the model was
    probably exported without `eval()`.
    """

    name = "lower-dropout"
    limits = ("dropout-training", "dropout-mask")
    example = """
        g (float[4] x) => (float[4] y) <float ratio = {0}, bool training = {1}> {
            y = Dropout(x, ratio, training)
        }
    """
    near_miss = "g (float[4] x) => (float[4] y) <float ratio = {0.5}> { y = Dropout(x, ratio) }"

    def fix(self, node: ir.Node, op: Builder, context: Context) -> list[Expr]:
        training = named_input(node, "training_mode")
        may_train = training is not None and scalar(training) is not False
        if may_train and scalar(named_input(node, "ratio")) != 0:
            raise Declined("it drops values at random; call eval() on the model before exporting")
        data = op.input("data")
        if op.opset < 12 and any(map(is_used, node.outputs[1:])):
            raise Declined("its mask is not defined before opset 12")
        return [data, op.Expand(op.constant(np.True_), op.Shape(data))]
