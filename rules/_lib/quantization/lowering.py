"""What the lowerings of quantised operators have in common."""

import onnx_ir as ir

from onnxfix.rewrite import Context, Declined, Lowering


class QuantizedLowering(Lowering):
    """Says whether INT8's speed survives the rewrite."""

    # Before the rules for 8-bit integers, which would treat the codes as ordinary numbers.
    goes_first = True

    def keeps_speed(self, node: ir.Node, context: Context) -> bool:
        return False

    def detect(self, node: ir.Node, context: Context) -> str | None:
        if (message := super().detect(node, context)) is None:
            return None
        try:
            keeps_speed = self.keeps_speed(node, context)
        except Declined:
            return message
        return message if keeps_speed else f"{message}; computed in float, it loses INT8's speed"
