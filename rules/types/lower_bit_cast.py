import onnx_ir as ir

from onnxfix.graph import Builder, Expr, attribute
from onnxfix.rewrite import Context, Declined, Lowering
from onnxfix.targets.element_types import T

from .._lib.types.carriers import converted, from_carrier
from ._float_bits import LAYOUTS, float_from_bits


class LowerBitCast(Lowering):
    """Replace a BitCast of integers with a wrapping Cast, or with arithmetic that makes a float.

    TensorRT has no BitCast. Results of float32, float16 and bfloat16 are supported; it has no
    DOUBLE to put 64 bits in. For a BitCast of floats, see lower-float-bit-cast.
    """

    name = "lower-bit-cast"
    operators = ("BitCast",)
    example = """
        <ir_version: 13, opset_import: ["" : 26]>
        g (uint8[6] x) => (float[6] y) { b = BitCast<to=3>(x) y = Cast<to=1>(b) }
    """
    near_miss = example.replace("uint8", "float").replace("to=3", "to=6")

    def detect(self, node: ir.Node, context: Context) -> str | None:
        source = node.inputs[0]
        reads_float = source is not None and source.dtype in LAYOUTS
        keeps_type = source is not None and source.dtype == attribute(node, "to")
        return None if reads_float and not keeps_type else super().detect(node, context)

    def fix(self, node: ir.Node, op: Builder, context: Context) -> Expr:
        x, dtype = op.input(0), T(attribute(node, "to"))
        if x.dtype == dtype:
            return x
        if x.dtype.is_integer() and dtype in LAYOUTS:
            signed = T.INT32 if dtype.bitwidth == 32 else T.INT16
            return float_from_bits(converted(x, signed), dtype)
        if (x.dtype.is_integer() or x.dtype == T.BOOL) and dtype.is_integer():
            return from_carrier(converted(x, dtype), dtype)
        raise Declined(f"TensorRT cannot hold the bits of {x.dtype.name} as {dtype.name}")
