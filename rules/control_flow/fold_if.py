import onnx_ir as ir

from onnxfix.graph import Builder, Expr, scalar, with_inner
from onnxfix.graph.operators.branches import branches
from onnxfix.rewrite import Context, NodeRule, Stage
from onnxfix.targets.limit import violations

from .._lib.branches import inline_branch


class FoldIf(NodeRule):
    """Replace an If whose condition is known with the branch that it takes.

    PyTorch exports `squeeze(dim)` and other tests of a size as an If whose branches differ in
    rank. TensorRT parses both branches, and refuses the model for the one that never runs. The
    condition is worked out from constants and symbolic shapes. An If that the target accepts stays.
    """

    name = "fold-if"
    stage = Stage.PREPARE
    operators = ("If",)
    example = """
        g (float[N,3] x) => (float[N,3] y) <int64[1] one = {1}> {
            shape = Shape(x)
            size = Gather(shape, one)
            is_one = Equal(size, one)
            y = If(is_one) <
                then_branch = a () => (float[] p) { p = Squeeze(x, one) },
                else_branch = b () => (float[] q) { q = Identity(x) }>
        }
    """
    near_miss = """
        g (float[4] x, bool flag) => (float[4] y) {
            y = If(flag) <
                then_branch = a () => (float[4] p) { p = Neg(x) },
                else_branch = b () => (float[4] q) { q = Abs(x) }>
        }
    """

    def detect(self, node: ir.Node, context: Context) -> str | None:
        if scalar(node.inputs[0]) is None:
            return None
        nodes = with_inner(node)
        broken = (limit for each in nodes for limit in violations(each, context.target))
        return next((f"{context.target} {limit.reason}" for limit in broken), None)

    def fix(self, node: ir.Node, op: Builder, context: Context) -> list[Expr]:
        return inline_branch(node, branches(node)[0 if scalar(node.inputs[0]) else 1], op)
