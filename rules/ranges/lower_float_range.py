import onnx_ir as ir

from onnxfix.graph import HALVES, Builder, Expr, scalar
from onnxfix.rewrite import Context, Lowering
from onnxfix.targets.limits.ranges import counted_to

from .._lib import FLOAT


class LowerFloatRange(Lowering):
    """Count in integers when a float Range runs up to a size that depends on the data.

    Speech models build their masks this way. TensorRT loses the bound of the size in the float and
    fails an assertion, on RTX "bound >= 0". The results are the same up to 2^24, beyond which a
    float32 Range no longer counts. Up to TensorRT 10, a Range of 16-bit floats counts in float32.
    """

    name = "lower-float-range"
    limits = ("float-range-of-size", "range-of-halves")
    example = """
        g (float[N] x) => (float[K] y) <float zero = {0}, float one = {1}, int64 axis = {1}> {
            found = NonZero(x)
            shape = Shape(found)
            size = Gather(shape, axis)
            limit = Cast<to=1>(size)
            y = Range(zero, limit, one)
        }
    """
    near_miss = example.replace("NonZero(x)", "Concat<axis=0>(x, x)").replace("= {1}>", "= {0}>")

    def fix(self, node: ir.Node, op: Builder, context: Context) -> Expr:
        if (dtype := op.input(0).dtype) in HALVES:
            return op.again(*(op(value).cast(FLOAT) for value in node.inputs))[0].cast(dtype)
        start, delta = (int(scalar(node.inputs[position])) for position in (0, 2))
        return op.Range(start, op(counted_to(node)), delta).cast(dtype)
