import onnx_ir as ir

from onnxfix.graph import Builder, Expr, attribute
from onnxfix.graph.editing.copying import folded_if_small
from onnxfix.rewrite import Context, Lowering

_FLOAT = ir.DataType.FLOAT


class LowerAffineGrid(Lowering):
    """Compute AffineGrid as a sum of the matrix's columns, each times a row of coordinates.

    TensorRT has no AffineGrid, and the standard's own definition of it fails for a batch of one.
    No MatMul is used, because TF32 would move the sampling points of a large image.
    """

    name = "lower-affine-grid"
    operators = ("AffineGrid",)
    example = """
        <ir_version: 9, opset_import: ["" : 20]>
        g (float[1,2,3] theta) => (float[1,3,4,2] y) <int64[4] size = {1, 1, 3, 4}> {
            y = AffineGrid(theta, size)
        }
    """

    def fix(self, node: ir.Node, op: Builder, context: Context) -> Expr:
        theta, size = op.input("theta"), op.input("size")
        spatial = size.static_dim(0) - 2
        axes = range(1, spatial + 1)

        def column(index: int) -> Expr:
            return op.Gather(theta, index, axis=2).unsqueeze(*axes)

        grid = column(spatial)
        for axis in axes:
            points = _coordinates(op.Gather(size, axis + 1), attribute(node, "align_corners"))
            points = points.cast(theta.dtype).unsqueeze(*range(1, spatial - axis + 2))
            grid = grid + column(spatial - axis) * folded_if_small(points)
        return grid


def _coordinates(length: Expr, align_corners: bool) -> Expr:
    """`length` positions from -1 to 1: of the pixels' centres, or with the ends on the corners."""
    index, count = length.op.Range(0, length, 1).cast(_FLOAT), length.cast(_FLOAT)
    if align_corners:
        return 2 * index / length.op.Max(count - 1, 1) - 1
    return (2 * index + 1) / count - 1
