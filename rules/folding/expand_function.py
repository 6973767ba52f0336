import onnx_ir as ir

from onnxfix.graph import Builder, Expr
from onnxfix.graph.editing.functions import expand_function, has_function_body
from onnxfix.graph.traits import RANDOM
from onnxfix.rewrite import Context, NodeRule, Stage
from onnxfix.targets.limit import violations

# Their bodies repeat the fault in other operators, or lose precision that the operator keeps.
_WORSE_EXPANDED = RANDOM | {"Range", "ReduceLogSumExp", "SequenceMap", "Softplus"}


class ExpandFunction(NodeRule):
    """Replace an operator with the simpler ones by which the ONNX standard defines it.

    This serves every operator that has such a definition, whenever the target lacks it, refuses
    this use of it or computes it wrongly, and no more specific rule applies: Attention, the losses,
    the windows, AffineGrid, CenterCropPad, Mish, Swish, RotaryEmbedding and others. Arithmetic on
    static shapes is folded away. The result may be slower than a native layer would be.
    """

    name = "expand-function"
    stage = Stage.FALLBACK
    example = """
        <ir_version: 8, opset_import: ["" : 18]>
        g (float[6,6,3] x) => (float[4,8,3] y) <int64[3] size = {4, 8, 3}> {
            y = CenterCropPad(x, size)
        }
    """
    near_miss = """
        <ir_version: 8, opset_import: ["" : 18]>
        g (float[2,8] x) => (float[2,8] y) { y = Mish(x) }
    """

    def detect(self, node: ir.Node, context: Context) -> str | None:
        if node.op_type in _WORSE_EXPANDED or not has_function_body(node):
            return None
        broken = violations(node, context.target)
        return f"{context.target} {broken[0].reason}" if broken else None

    def fix(self, node: ir.Node, op: Builder, context: Context) -> list[Expr | None]:
        return expand_function(node, op)
