import onnx_ir as ir

from onnxfix.graph import Builder, Expr, producer, stored
from onnxfix.graph.analysis.squares import SQUARE_REDUCTIONS, base_of_square, square_to_root
from onnxfix.graph.traits import MEANS
from onnxfix.rewrite import Context, NodeRule, Replacement, Stage

_HALF, _FLOAT = ir.DataType.FLOAT16, ir.DataType.FLOAT


class Fp32Statistics(NodeRule):
    """Keep a variance, RMS or L2 norm in FP32, from the square through the root.

    In an FP16 graph the square overflows from 256 up and vanishes below 0.0002. Casting round Pow
    and ReduceMean alone is not enough, because their mean overflows on the way back, so one region
    runs through the root, after which the value fits again.
    """

    name = "fp32-statistics"
    stage = Stage.PROTECT
    operators = SQUARE_REDUCTIONS
    example = """
        g (float16[N,8] x) => (float16[N,8] y) {
            square = Mul(x, x)
            total = ReduceSum(square)
            length = Sqrt(total)
            y = Div(x, length)
        }
    """
    near_miss = """
        g (float16[N,8] x, float16[N,8] w) => (float16[1,1] y) {
            product = Mul(x, w)
            y = ReduceSum(product)
        }
    """

    def detect(self, node: ir.Node, context: Context) -> str | None:
        if any(member.outputs[0].dtype == _HALF for member in square_to_root(node)):
            return "a sum of squares overflows in FP16"
        return None

    def fix(self, node: ir.Node, op: Builder, context: Context) -> Replacement:
        region = square_to_root(node)
        end = region[-1].outputs[0]
        return {end: _Widener(op, region).wide(end).cast(op(end).dtype)}


class _Widener:
    def __init__(self, op: Builder, region: list[ir.Node]) -> None:
        self.op, self.region = op, region
        self.done: dict[ir.Value, Expr] = {}

    def wide(self, value: ir.Value) -> Expr:
        """`value` in FP32 where it was FP16: recomputed inside the region, and cast outside it."""
        if value not in self.done:
            self.done[value] = self.compute(value)
        return self.done[value]

    def compute(self, value: ir.Value) -> Expr:
        node, is_half = value.producer(), value.dtype == _HALF
        if node is None or not (node in self.region or (is_half and _is_part_of_variance(value))):
            if is_half and (tensor := stored(value)) is not None:
                return self.op.constant(tensor.numpy(), _FLOAT)
            return self.op(value).cast(_FLOAT) if is_half else self.op(value)
        inputs = [None if source is None else self.wide(source) for source in node.inputs]
        if node.op_type == "Cast" and inputs[0] is not None:
            return inputs[0].cast(_FLOAT if is_half else self.op(value).dtype)
        return self.op.again(*inputs, node=node)[0]


def _is_part_of_variance(value: ir.Value) -> bool:
    """A variance by subtraction also squares the mean, which must not be rounded first."""
    return base_of_square(value) is not None or producer(value, *MEANS) is not None
