import onnx_ir as ir

from onnxfix.graph import Builder, attribute, attributes
from onnxfix.rewrite import Context, Lowering, Replacement
from onnxfix.targets.limit import MISSING_OPERATOR

from ._moments import Moments


class LowerLayerNorm(Lowering):
    """Spell out LayerNormalization for TensorRT 8.5, and its Mean and InvStdDev for all.

    TensorRT 8.5 has no such layer, and later releases give only its first output, for which they
    keep the operator. The statistics are taken in FP32, also in an FP16 graph.
    """

    name = "lower-layer-norm"
    operators = ("LayerNormalization",)
    limits = (MISSING_OPERATOR, "layer-norm-outputs")
    example = """
        g (float[N,4] x) => (float[N,4] y, float[N,1] mean) <float[4] scale = {1, 2, 0.5, -1}> {
            y, mean = LayerNormalization(x, scale)
        }
    """
    near_miss = example.replace(", float[N,1] mean", "").replace("y, mean", "y")

    def fix(self, node: ir.Node, op: Builder, context: Context) -> Replacement:
        x, epsilon, axis = op.input("X"), attribute(node, "epsilon"), attribute(node, "axis")
        moments = Moments.of(x, range(axis, 0) if axis < 0 else range(axis, x.rank))
        if context.target.has_operator("LayerNormalization"):
            y = op.LayerNormalization(*node.inputs, **attributes(node))
        else:
            y = moments.normalized(epsilon).cast(x.dtype) * op.input("Scale")
            y = y if (bias := op.optional_input("B")) is None else y + bias
        stash = ir.DataType(attribute(node, "stash_type"))
        return [y, moments.mean.cast(stash), (1 / moments.deviation(epsilon)).cast(stash)]
