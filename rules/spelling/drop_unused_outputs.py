import onnx
import onnx_ir as ir

from onnxfix.graph import Builder, is_used, schema
from onnxfix.rewrite import Context, NodeRule, Stage
from onnxfix.targets.limit import violations

from .._lib.trial import lifted_limits

_OPTIONAL = onnx.defs.OpSchema.FormalParameterOption.Optional


class DropUnusedOutputs(NodeRule):
    """Remove optional outputs that nothing reads, when the target refuses the node for them.

    TensorRT has no indices for MaxPool, no statistics for LayerNormalization and no cache for
    Attention, and fails even when they are unused. Without them the native layer stays.
    """

    name = "drop-unused-outputs"
    stage = Stage.PREPARE
    example = """
        <ir_version: 11, opset_import: ["" : 23]>
        g (float16[1,2,4,16] q, float16[1,2,4,16] k) => (float16[1,2,4,16] y) {
            y, keys, values = Attention(q, k, k)
        }
    """
    near_miss = "g (float[4] x) => (float[4] y) { y, mask = Dropout(x) }"

    def detect(self, node: ir.Node, context: Context) -> str | None:
        if len(node.outputs) < 2 or not violations(node, context.target):
            return None
        if (needed := _needed_outputs(node)) == len(node.outputs):
            return None
        lifted = lifted_limits(node, context.target, node.inputs, needed)
        return f"{context.target} {lifted[0].reason}" if lifted else None

    def fix(self, node: ir.Node, op: Builder, context: Context) -> None:
        node.resize_outputs(_needed_outputs(node))


def _needed_outputs(node: ir.Node) -> int:
    definition, count = schema(node), len(node.outputs)
    # The number of outputs is what puts a BatchNormalization in training mode.
    if definition is None or node.op_type == "BatchNormalization":
        return count
    optional = [formal.option == _OPTIONAL for formal in definition.outputs]
    while 1 < count <= len(optional) and optional[count - 1]:
        if is_used(node.outputs[count - 1]):
            break
        count -= 1
    return count
