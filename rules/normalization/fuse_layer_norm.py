import onnx_ir as ir

from onnxfix.graph import Builder
from onnxfix.rewrite import Context, NodeRule, Replacement, Stage

from ._algebra import find_norm
from ._fuse import fused, is_better_left


class FuseLayerNorm(NodeRule):
    """Fuse a decomposed LayerNorm into LayerNormalization.

    Spelled out, the variance squares the activations, which overflows FP16 from 256 up and gives
    zeros, with no NaN to warn of it. TensorRT runs the operator as an INormalizationLayer with FP32
    statistics. Raising the opset alone fuses nothing.

    The match is algebraic, so it covers torch's, Keras's and hand-written forms, with or without
    scale and bias. Other axes than the last, as in NAFNet, are transposed there and back. Between
    convolutions that slows an engine, so --precision leaves such a norm spelled out, with FP32
    statistics. TensorRT 8.5 has no such layer: there the norm stays, and scale-norm or
    fp32-statistics protects it.

    Statistics over the batch stay too. So does a norm that feeds dynamic quantisation, which would
    turn a change in its last bit into a whole step.
    """

    name = "fuse-layer-norm"
    stage = Stage.FUSE
    severity = "warning"
    operators = ("Sqrt", "Pow", "BatchNormalization")
    example = """
        <ir_version: 7, opset_import: ["" : 13]>
        g (float[N,4] x) => (float[N,4] y)
        <float two = {2}, float epsilon = {1e-5}, float[4] scale = {1, 2, 0.5, -1}> {
            mean = ReduceMean<axes=[-1]>(x)
            centred = Sub(x, mean)
            square = Pow(centred, two)
            variance = ReduceMean<axes=[-1]>(square)
            padded = Add(variance, epsilon)
            deviation = Sqrt(padded)
            normal = Div(centred, deviation)
            y = Mul(normal, scale)
        }
    """
    near_miss = example.replace("<axes=[-1]>(square)", "<axes=[0]>(square)")

    def detect(self, node: ir.Node, context: Context) -> str | None:
        norm = find_norm(node) if context.target.has_operator("LayerNormalization") else None
        if norm is None or not norm.centred or is_better_left(norm, context):
            return None
        return "a decomposed LayerNorm overflows in FP16"

    def fix(self, node: ir.Node, op: Builder, context: Context) -> Replacement:
        norm = find_norm(node)
        assert norm is not None
        return {norm.result: fused(norm, op, context)}
