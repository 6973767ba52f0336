import onnx_ir as ir

from onnxfix.graph import Builder, Expr, attribute
from onnxfix.rewrite import Context, Declined
from onnxfix.targets.limit import MISSING_OPERATOR
from onnxfix.targets.releases import NEWEST_RTX

from ._attention import attend, split_heads
from ._common import MicrosoftLowering, decline_unknown_parts, microsoft, with_header


class LowerMsMultiHeadAttention(MicrosoftLowering):
    """Write out onnxruntime's MultiHeadAttention.

    Of the TensorRT releases only RTX 1.7 parses it, and only with no bias, padding mask or cache.
    The rewrite is MatMul, Softmax and MatMul, and takes all of those. Packed inputs and a shared
    cache buffer are declined.
    """

    name = "lower-ms-multi-head-attention"
    operators = microsoft("MultiHeadAttention")
    limits = (MISSING_OPERATOR, "microsoft-attention")
    example = with_header("""
        g (float[1,3,4] q, float[1,3,4] k, float[1,3,4] v, float[12] b) => (float[1,3,4] y) {
            y = com.microsoft.MultiHeadAttention<num_heads=2>(q, k, v, b)
        }
    """)
    near_miss = example.replace(", float[12] b", "").replace("v, b)", "v)")
    near_miss_target = NEWEST_RTX

    def fix(self, node: ir.Node, op: Builder, context: Context) -> list[Expr]:
        decline_unknown_parts(op, 8, "num_heads", "scale", "mask_filter_value", "unidirectional")
        if op.optional_input(2) is None:
            raise Declined("its inputs are packed, which only onnxruntime's GPU kernels take")
        if not (heads := attribute(node, "num_heads")):
            raise Declined("it has no num_heads")
        query, key, value = (_heads(op, position, heads) for position in range(3))
        mask, bias, past_key = map(op.optional_input, (4, 5, 6))
        if past_key is not None:
            key = op.Concat(past_key, key, axis=2)
            value = op.Concat(op.input(7), value, axis=2)
        past = 0 if past_key is None else past_key.dim(2)
        return [attend(query, key, value, mask, bias, past), key, value]


def _heads(op: Builder, position: int, heads: int) -> Expr:
    """The query, key or value, with its share of the packed bias."""
    x, bias = op.input(position), op.optional_input(3)
    if x.rank == 4:
        return x  # cross-attention's cached projection, which has its bias already
    if bias is not None:
        width = op.input(0).dim(2)
        x = x + bias.slice(0, width * position, width * (position + 1) if position < 2 else None)
    return split_heads(x, heads)
