import onnx_ir as ir

from onnxfix.graph import Builder, Expr, attribute
from onnxfix.rewrite import Context, Declined
from onnxfix.targets.limit import MISSING_OPERATOR
from onnxfix.targets.releases import NEWEST_RTX

from ._attention import count, merge_heads, split_heads
from ._common import MicrosoftLowering, decline_unknown_parts, microsoft, with_header
from ._rotary import rotate


class LowerMsRotary(MicrosoftLowering):
    """Write out onnxruntime's RotaryEmbedding.

    TensorRT-RTX 1.7 parses some of its forms, and 1.4 confuses it with the standard's operator of
    that name. The rewrite gathers the cosines and sines and rotates each pair of elements.
    """

    name = "lower-ms-rotary"
    operators = microsoft("RotaryEmbedding")
    limits = (MISSING_OPERATOR, "microsoft-rotary")
    example = with_header("""
        g (float[1,2,8] x) => (float[1,2,8] y)
        <int64[1] start = {1}, float[3,2] t = {-0.2, 0.9, 0.1, 0.4, -0.7, 0.5}> {
            y = com.microsoft.RotaryEmbedding(x, start, t, t)
        }
    """)
    near_miss = example.replace("int64[1] start = {1}", "int64[1,2] start = {1, 2}").replace(
        "Embedding", "Embedding<num_heads=2>"
    )
    near_miss_target = NEWEST_RTX

    def fix(self, node: ir.Node, op: Builder, context: Context) -> Expr:
        decline_unknown_parts(op, 4, "num_heads", "rotary_embedding_dim", "interleaved", "scale")
        if attribute(node, "scale", 1) != 1:
            raise Declined("onnxruntime's CPU kernel ignores its scale")
        x, positions, cosines, sines = map(op.input, range(4))
        if rotated := attribute(node, "rotary_embedding_dim"):
            cosines, sines = (_columns(table, rotated // 2) for table in (cosines, sines))
        heads = x
        if x.rank == 3:
            given = attribute(node, "num_heads") if rotated else None
            heads = split_heads(x, given or x.static_dim(2) // (2 * cosines.static_dim(1)))
        if positions.rank < 2:
            positions = count(heads, 2).unsqueeze(0) + positions
        y = rotate(heads, positions, cosines, sines, bool(attribute(node, "interleaved")))
        return merge_heads(y) if x.rank == 3 else y


def _columns(table: Expr, wanted: int) -> Expr:
    if table.static_dim(1) != wanted:
        raise Declined("its tables are not half as wide as rotary_embedding_dim")
    return table
