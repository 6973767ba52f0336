import onnx_ir as ir

from onnxfix.graph import Builder, Expr, attribute
from onnxfix.graph.analysis.bounds import EXACT_IN_FLOAT, magnitude
from onnxfix.rewrite import Context, Declined, Lowering
from onnxfix.targets.element_types import SAMPLING, WITHOUT_BFLOAT16, T

from .._lib import clamp
from .._lib.types.digits import digit_by_digit

_OTHERS = ("ArgMax", "ArgMin", "DepthToSpace", "Pad", "PRelu", "Relu", "Sign", "SpaceToDepth")


class LowerOperandType(Lowering):
    """Run an operator that TensorRT has only for other types on integers, booleans or BF16.

    Booleans go through int32. Relu, PRelu and Sign become comparisons. Nearest GridSample and
    Upsample run in float32, 16 bits at a time unless the values are known to be at most 2^24:
    that takes two passes for int32 and four for int64. Interpolated integers are declined,
    because runtimes round them differently. On TensorRT 8.5, ArgMax and ArgMin search a mask of
    the extreme. ConvTranspose, GRU, HardSwish and Mish take BF16 through float32.
    """

    name = "lower-operand-type"
    operators = (*_OTHERS, *SAMPLING, *WITHOUT_BFLOAT16)
    limits = ("operand-type",)
    example = "g (int32[8] x) => (int32[8] y) { y = Relu(x) }"
    near_miss = example.replace("int32", "float")

    def fix(self, node: ir.Node, op: Builder, context: Context) -> Expr | list[Expr]:
        x = op.input(0)
        if node.op_type in WITHOUT_BFLOAT16:
            wide = (op(v).cast(T.FLOAT) if v and v.dtype == x.dtype else v for v in node.inputs)
            return [result.cast(x.dtype) for result in op.again(*wide)]
        if node.op_type in SAMPLING:
            return _sample(node, op, x)
        match node.op_type:
            case "Relu":
                return op.Where(x < 0, 0, x)
            case "Sign":
                return clamp(x, -1, 1)
            case "PRelu":
                return op.Where(x < 0, x * op.input(1), x)
            case "ArgMax" | "ArgMin":
                reduce = op.ReduceMax if node.op_type == "ArgMax" else op.ReduceMin
                extreme = op.Equal(x, reduce(x, axes=[attribute(node, "axis")]))
                return op.again((extreme if node.op_type == "ArgMax" else ~extreme).cast(T.FLOAT))
        whole = (op(v).cast(T.INT32) if v and v.dtype == x.dtype else v for v in node.inputs)
        return op.again(*whole)[0].cast(x.dtype)


def _sample(node: ir.Node, op: Builder, x: Expr) -> Expr:
    if attribute(node, "mode") != "nearest":
        raise Declined("runtimes differ on how interpolated integers are rounded")

    def in_float(part: Expr) -> Expr:
        return op.again(part.cast(T.FLOAT))[0].cast(x.dtype)

    if magnitude(x.value) <= EXACT_IN_FLOAT:
        return in_float(x)
    return digit_by_digit(x, in_float)
