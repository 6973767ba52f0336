import math

import onnx_ir as ir

from onnxfix.graph import Builder, Expr, constant, dims, is_constant, is_used
from onnxfix.graph.operators.branches import is_container
from onnxfix.rewrite import Context, NodeRule
from onnxfix.targets.limit import violations

MAX_ELEMENTS = 1 << 24


class FoldConstants(NodeRule):
    """Replace a node that the target refuses with its result, when its inputs are all constant.

    This removes MelWeightMatrix, the window operators, and any other operator that only prepares
    weights. Nodes that TensorRT accepts are left for it to fold. A result may have up to
    16,777,216 elements.
    """

    name = "fold-constants"
    example = """
        g (float[2,9] x) => (float[2,3] y)
        <int64 bins = {3}, int64 n = {16}, int64 rate = {8000},
         float low = {0}, float high = {4000}> {
            weights = MelWeightMatrix(bins, n, rate, low, high)
            y = MatMul(x, weights)
        }
    """
    near_miss = "g (float[2] x) => (float[2] y) <float[2] w = {1, 2}> { e = Exp(w) y = Add(x, e) }"

    def detect(self, node: ir.Node, context: Context) -> str | None:
        # The first two are what folding leaves. A dequantised weight has rules that keep it small.
        if node.op_type in ("Constant", "Identity", "DequantizeLinear"):
            return None
        used = [value for value in node.outputs if is_used(value)]
        if not used or not all(map(is_constant, used)):
            return None
        broken = violations(node, context.target)
        if not broken or not all(map(_can_store, used)):
            return None
        return f"{context.target} {broken[0].reason}"

    def fix(self, node: ir.Node, op: Builder, context: Context) -> list[Expr | None]:
        return [
            op.constant(ir.Tensor(op(value).numpy(), value.dtype)) if is_used(value) else None
            for value in node.outputs
        ]


def _can_store(value: ir.Value) -> bool:
    if is_container(value) or math.prod(size or 1 for size in dims(value) or ()) > MAX_ELEMENTS:
        return False
    array = constant(value)
    return array is not None and array.size <= MAX_ELEMENTS and array.dtype.kind not in "OSU"
