import numpy as np
import onnx_ir as ir

from onnxfix.graph import Array, Builder, Expr, attribute
from onnxfix.rewrite import Context

from .._lib import FLOAT, UINT8
from .._lib.quantization.codes import packed
from ._blocks import unpack
from ._common import MicrosoftLowering, decline_unknown_parts, microsoft, with_header


class LowerMsGatherQuantized(MicrosoftLowering):
    """Rewrite onnxruntime's GatherBlockQuantized as a Gather of codes and one of scales.

    It is the embedding look-up of a block-quantised model. The table is stored as int8, so a
    4-bit one doubles in size.
    """

    name = "lower-ms-gather-quantized"
    operators = microsoft("GatherBlockQuantized")
    example = with_header("""
        g (int64[3] ids) => (float[3,4] y)
        <uint8[2,2] table = {146, 94, 37, 28}, float[2,1] s = {0.5, 0.25}> {
            y = com.microsoft.GatherBlockQuantized<block_size=16>(table, ids, s)
        }
    """)

    def fix(self, node: ir.Node, op: Builder, context: Context) -> Expr:
        decline_unknown_parts(op, 4, "bits", "block_size", "quantize_axis", "gather_axis")
        data, indices, scales, zeros = *map(op.input, range(3)), op.optional_input(3)
        bits, is_packed = attribute(node, "bits", 4), data.dtype == UINT8
        codes = unpack(data.numpy(), bits) if is_packed else data.numpy().astype(np.float32)
        axis = attribute(node, "quantize_axis", 1) % codes.ndim
        picked = attribute(node, "gather_axis", 0) % codes.ndim
        length = codes.shape[axis]
        blocks = np.arange(length) // (attribute(node, "block_size", 128) or length)

        def per_element(values: Array) -> Expr:
            """Scales or zero points for the gathered codes."""
            shape = [*codes.shape[:axis], values.shape[axis], *codes.shape[axis + 1 :]]
            table = op.constant(np.broadcast_to(values, shape), FLOAT)
            if axis == picked:
                return op.Gather(table, op.Gather(blocks, indices), axis=axis)
            moved = axis if axis < picked else axis - codes.ndim
            return op.Gather(op.Gather(table, indices, axis=picked), blocks, axis=moved)

        middle = 2 ** (bits - 1) if is_packed and zeros is None else 0
        steps = op.Gather(packed(op, codes - middle).minus(0), indices, axis=picked)
        if zeros is not None:
            points = unpack(zeros.numpy(), bits) if is_packed else zeros.numpy()
            steps = steps - per_element(points[..., : scales.static_dim(-1)].astype(np.float32))
        return (steps * per_element(scales.numpy())).cast(scales.dtype)
