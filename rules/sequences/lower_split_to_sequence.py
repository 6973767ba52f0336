import onnx_ir as ir

from onnxfix.graph import Builder, Expr, attribute
from onnxfix.rewrite import Context, Declined, Lowering

from ._elements import MAX_LENGTH, construct


class LowerSplitToSequence(Lowering):
    """Replace SplitToSequence with Split, when the number of pieces is constant.

    PyTorch exports `chunk`, `split` and `unbind` this way, and TensorRT has no sequences. There
    may be up to 1,024 pieces.
    """

    name = "lower-split-to-sequence"
    operators = ("SplitToSequence",)
    example = """
        g (float[2,6] x) => (float[2,3] y) <int64 size = {3}, int64 last = {-1}> {
            halves = SplitToSequence<axis = 1>(x, size)
            y = SequenceAt(halves, last)
        }
    """
    near_miss = example.replace("[2,6]", "[2,N]")

    def fix(self, node: ir.Node, op: Builder, context: Context) -> Expr:
        data, split, axis = op.input(0), op.optional_input("split"), attribute(node, "axis")
        sizes: Expr | list[int]
        if split is not None and split.rank == 1:
            sizes, count = split, split.static_dim(0)
        else:
            chunk = 1 if split is None else int(split.numpy())
            if chunk < 1:
                raise Declined("its split size is not positive")
            whole, rest = divmod(data.static_dim(axis), chunk)
            count = whole + bool(rest)
            sizes = [chunk] * min(whole, MAX_LENGTH) + [rest] * bool(rest)
        if count > MAX_LENGTH:
            raise Declined(f"it makes more than {MAX_LENGTH} pieces")
        if isinstance(sizes, Expr):
            sizes = sizes.cast(ir.DataType.INT64)
        pieces = op.call("Split", data, sizes, axis=axis, outputs=count) if count else []
        if split is None and not attribute(node, "keepdims"):
            pieces = [piece.squeeze(axis) for piece in pieces]
        return construct(op, pieces, data)
