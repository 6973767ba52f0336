import onnx_ir as ir

from onnxfix.graph import Builder, Expr, attribute
from onnxfix.rewrite import Context, Lowering, Replacement

from .._lib import along
from ._moments import Moments


class LowerBatchNormTraining(Lowering):
    """Spell out a BatchNormalization that uses the statistics of its batch.

    TensorRT has no training mode. The rewrite keeps what the model computes, which is rarely what
    its author meant: each result depends on the rest of the batch. Unless that is intended, call
    eval() on the model and export it again.
    """

    name = "lower-batch-norm-training"
    limits = ("batch-norm-training",)
    example = """
        g (float[N,2,5] x) => (float[N,2,5] y)
        <float[2] scale = {1,2}, float[2] bias = {3,4}, float[2] m = {0,0}, float[2] v = {1,1}> {
            y, mean, variance = BatchNormalization<training_mode=1>(x, scale, bias, m, v)
        }
    """
    near_miss = example.replace(", mean, variance", "").replace("<training_mode=1>", "")

    def fix(self, node: ir.Node, op: Builder, context: Context) -> Replacement:
        x, scale, bias, mean, variance = (op.input(position) for position in range(5))
        moments, momentum = Moments.of(x, [0, *range(2, x.rank)]), attribute(node, "momentum")
        y = moments.normalized(attribute(node, "epsilon"))
        y = y * along(scale.cast(y.dtype), 1, x.rank) + along(bias.cast(y.dtype), 1, x.rank)

        def running(old: Expr, new: Expr) -> Expr:
            return old * momentum + new.reshape(-1).cast(old.dtype) * (1 - momentum)

        return [y.cast(x.dtype), running(mean, moments.mean), running(variance, moments.variance)]
