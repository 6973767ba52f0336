import math

import onnx_ir as ir

from onnxfix.graph import Builder, constant, dims, is_constant, stored, subgraphs
from onnxfix.graph.editing.edit import remove_if_dead
from onnxfix.rewrite import Context, NodeRule, Stage
from onnxfix.targets.limit import violations

from .._lib.trial import lifted_limits

MAX_ELEMENTS = 1 << 16


class FoldOperands(NodeRule):
    """Store an operand that the target needs as an initializer, when it is a computed constant.

    TensorRT's parser reads axes, K, windows and the like itself, and refuses them when nodes
    compute them, even from constants or static dimensions. Only the operands that are in the way
    are folded, up to 65,536 elements each.
    """

    name = "fold-operands"
    stage = Stage.PREPARE
    example = """
        <ir_version: 8, opset_import: ["" : 18]>
        g (float[2,4] x) => (float[2,1] y) <int64 last = {-1}, int64[1] flat = {-1}> {
            axes = Reshape(last, flat)
            y = ReduceMean(x, axes)
        }
    """
    near_miss = """
        g (float[2,4] x) => (float[8] y) <int64 last = {-1}, int64[1] flat = {-1}> {
            shape = Reshape(last, flat)
            y = Reshape(x, shape)
        }
    """

    def detect(self, node: ir.Node, context: Context) -> str | None:
        if not any(map(_is_foldable, node.inputs)) or not violations(node, context.target):
            return None
        if subgraphs(node):
            return None
        lifted = lifted_limits(node, context.target, _folded_inputs(node), len(node.outputs))
        return f"{context.target} {lifted[0].reason}" if lifted else None

    def fix(self, node: ir.Node, op: Builder, context: Context) -> None:
        inputs, before = _folded_inputs(node), node.inputs
        wanted = lifted_limits(node, context.target, inputs, len(node.outputs))
        for position, original in enumerate(before):
            fewer = [*inputs[:position], original, *inputs[position + 1 :]]
            if lifted_limits(node, context.target, fewer, len(node.outputs)) == wanted:
                inputs = fewer
        for position, value in enumerate(inputs):
            if value is not None and value is not before[position]:
                node.replace_input_with(position, op.constant(value.const_value).value)
        op.insert_before(node)
        remove_if_dead(value for value in before if value is not None)


def _is_foldable(value: ir.Value | None) -> bool:
    node = None if value is None else value.producer()
    # Folding a dequantised weight would lose its integer kernel.
    if value is None or node is None or node.op_type in ("Constant", "DequantizeLinear"):
        return False
    small = math.prod(size or 1 for size in dims(value) or ()) <= MAX_ELEMENTS
    return small and is_constant(value) and stored(value) is None


def _folded_inputs(node: ir.Node) -> list[ir.Value | None]:
    return [_stand_in(value) if value and _is_foldable(value) else value for value in node.inputs]


def _stand_in(value: ir.Value) -> ir.Value:
    array = constant(value)
    if array is None or array.size > MAX_ELEMENTS or array.dtype.kind in "OSU":
        return value
    tensor = ir.Tensor(array, value.dtype)
    kind, shape = ir.TensorType(tensor.dtype), ir.Shape(array.shape)
    return ir.Value(name=value.name, type=kind, shape=shape, const_value=tensor)
