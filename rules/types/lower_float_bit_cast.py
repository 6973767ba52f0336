import onnx_ir as ir

from onnxfix.graph import Builder, Expr, attribute
from onnxfix.rewrite import Context, Lowering
from onnxfix.targets.element_types import T

from .._lib.types.carriers import converted, from_carrier
from ._float_bits import LAYOUTS, bits_of_float, float_from_bits


class LowerFloatBitCast(Lowering):
    """Replace a BitCast of floats with arithmetic that works out their bits.

    It is exact for every number, infinity and signed zero. Arithmetic cannot see the sign or
    payload of a NaN, so each NaN gives the bits of the default one; that makes the rule unsafe.
    """

    name = "lower-float-bit-cast"
    operators = ("BitCast",)
    unsafe = True
    example = """
        <ir_version: 13, opset_import: ["" : 26]>
        g (float[6] x) => (int32[6] y) { y = BitCast<to=6>(x) }
    """

    def detect(self, node: ir.Node, context: Context) -> str | None:
        source = node.inputs[0]
        if source is None or source.dtype not in LAYOUTS or source.dtype == attribute(node, "to"):
            return None
        return super().detect(node, context)

    def fix(self, node: ir.Node, op: Builder, context: Context) -> Expr:
        bits, dtype = bits_of_float(op.input(0)), T(attribute(node, "to"))
        if dtype in LAYOUTS:
            return float_from_bits(bits, dtype)
        return from_carrier(converted(bits, dtype), dtype)
