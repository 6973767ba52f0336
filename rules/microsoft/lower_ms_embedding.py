import onnx_ir as ir

from onnxfix.graph import Builder, Expr, attribute
from onnxfix.rewrite import Context

from .._lib import INT32
from .._lib.quantization.grid import dequantize, grid_at
from ._common import MicrosoftLowering, decline_unknown_parts, microsoft, with_header

_WORDS, _POSITIONS, _SEGMENTS, _GAMMA, _BETA = range(2, 7)


class LowerMsEmbedding(MicrosoftLowering):
    """Take apart onnxruntime's EmbedLayerNormalization, and its quantised form.

    It is BERT's word, position and segment look-ups, their sum and a LayerNormalization, with the
    number of unmasked tokens as a second output. Quantised tables stay 8-bit in the file.
    """

    name = "lower-ms-embedding"
    operators = microsoft("EmbedLayerNormalization", "QEmbedLayerNormalization")
    example = with_header("""
        g (int32[1,2] ids) => (float[1,2,3] y)
        <float[3,3] t = {-0.4, 2, 0.6, 0.7, -0.5, -1.6, 0.2, 0.1, -1.2}, float[3] w = {1, 2, -1}> {
            y, lengths = com.microsoft.EmbedLayerNormalization(ids, , t, t, , w, w)
        }
    """)

    def fix(self, node: ir.Node, op: Builder, context: Context) -> list[Expr]:
        is_quantized = node.op_type.startswith("Q")
        decline_unknown_parts(op, 18 if is_quantized else 9, "epsilon", "mask_index_type")

        def weight(position: int) -> Expr:
            x = op.input(position)
            return dequantize(x, grid_at(op, position + 6, position + 11, x)) if is_quantized else x

        ids, segments, mask = op.input(0), op.optional_input(1), op.optional_input(7)
        positions = None if is_quantized else op.optional_input(8)
        if positions is None:
            positions = op.Range(0, op.vector(ids.dim(1)).reshape(), 1)
        total = op.Gather(weight(_WORDS), ids) + op.Gather(weight(_POSITIONS), positions)
        if segments is not None:
            total = total + op.Gather(weight(_SEGMENTS), segments)
        epsilon = attribute(node, "epsilon", 1e-12)
        y = op.LayerNormalization(total, weight(_GAMMA), weight(_BETA), epsilon=epsilon)
        kept = ids * 0 if mask is None else op.Equal(mask, 1).cast(INT32)
        return [y, op.ReduceSum(kept, axes=[1], keepdims=0), total]
