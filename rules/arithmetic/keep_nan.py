import functools
import operator

import onnx_ir as ir

from onnxfix.graph import Builder, Expr, producer, scalar
from onnxfix.rewrite import Context, Lowering
from onnxfix.targets.limits.arithmetic import NAN_DROPPING


class KeepNan(Lowering):
    """Test for NaN before a Min, Max, Clip or Relu, and not after it.

    In an engine these return their other operand where onnxruntime returns NaN, so an IsNaN of
    the result finds nothing. Only the test is rewritten: the result itself still drops NaN.
    """

    name = "keep-nan"
    advisory = True
    limits = ("nan-dropped",)
    example = "g (float[8] x) => (bool[8] y) { r = Sqrt(x) m = Min(r, x) y = IsNaN(m) }"
    near_miss = example.replace("Min", "Add")

    def fix(self, node: ir.Node, op: Builder, context: Context) -> Expr:
        source = producer(node.inputs[0], *NAN_DROPPING)
        assert source is not None
        operands = [op(v) for v in source.inputs[: 1 if source.op_type == "Clip" else None]]
        suspects = [x for x in operands if not _is_a_number(x)] or operands
        return functools.reduce(operator.or_, map(op.IsNaN, suspects))


def _is_a_number(x: Expr) -> bool:
    number = scalar(x.value)
    return number is not None and number == number and not x.rank
