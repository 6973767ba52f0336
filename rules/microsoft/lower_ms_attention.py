import onnx_ir as ir

from onnxfix.graph import Builder, Expr, attribute
from onnxfix.rewrite import Context, Declined

from .._lib import FLOAT
from .._lib.quantization.products import less_zero, matmul
from ._attention import attend, split_heads
from ._common import MicrosoftLowering, decline_unknown_parts, microsoft, with_header

_SETTINGS = ("num_heads", "scale", "mask_filter_value", "unidirectional", "qkv_hidden_sizes")


class LowerMsAttention(MicrosoftLowering):
    """Write out onnxruntime's Attention and QAttention.

    They project one input to query, key and value with a packed weight. TensorRT-RTX takes the
    first for the standard's Attention, and fails. The rewrite is MatMul, Softmax and MatMul, with
    any mask of rank 1 to 3, an attention bias, causal masking and a cache. QAttention's
    projection is computed exactly in float32, which loses INT8's speed. Rotary embedding, masks
    of rank 4 and a shared cache buffer are declined: only onnxruntime's GPU kernels have them.
    """

    name = "lower-ms-attention"
    operators = microsoft("Attention", "QAttention")
    example = with_header("""
        g (float[1,3,4] x, float[4,12] w, float[12] b) => (float[1,3,4] y) {
            y = com.microsoft.Attention<num_heads=2>(x, w, b)
        }
    """)

    def fix(self, node: ir.Node, op: Builder, context: Context) -> list[Expr]:
        x, weight = op.input(0), op.input(1)
        if node.op_type == "QAttention":
            decline_unknown_parts(op, 9, *_SETTINGS)
            mask, past, bias = op.optional_input(5), op.optional_input(8), None
            operands = less_zero(x, op.optional_input(6)), less_zero(weight, op.optional_input(7))
            packed = matmul(*operands).cast(FLOAT) * (op.input(3) * op.input(4)).cast(FLOAT)
            packed = packed.cast(op.input(2).dtype)
        else:
            decline_unknown_parts(op, 6, *_SETTINGS)
            mask, past, bias = map(op.optional_input, (3, 4, 5))
            packed = x @ weight
        if (offset := op.optional_input(2)) is not None:
            packed = packed + offset
        sizes = attribute(node, "qkv_hidden_sizes") or [weight.static_dim(1) // 3] * 3
        if not (heads := attribute(node, "num_heads")):
            raise Declined("it has no num_heads")
        parts = op.call("Split", packed, split=sizes, axis=2, outputs=3)
        query, key, value = (split_heads(part, heads) for part in parts)
        if past is not None:
            key = op.Concat(op.Gather(past, 0), key, axis=2)
            value = op.Concat(op.Gather(past, 1), value, axis=2)
        y = attend(query, key, value, mask, bias, 0 if past is None else past.dim(3))
        return [y, op.Concat(key.unsqueeze(0), value.unsqueeze(0), axis=0)]
