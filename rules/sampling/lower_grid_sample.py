import onnx_ir as ir

from onnxfix.graph import Builder, Expr, attribute
from onnxfix.rewrite import Context, Lowering

from .._lib import Size, clamp, in_float, product, real
from .._lib.interpolation import (
    Tap,
    image_numbers,
    interpolate,
    reflected,
    taps_round,
    zero_bordered,
)


class LowerGridSample(Lowering):
    """Compute a cubic or volumetric GridSample with gathers.

    TensorRT takes opset 20's "cubic" for "nearest" with no warning, and the older "bicubic" is not
    valid at that opset. Classic TensorRT also samples only 2-D images. The replacement gathers
    each pixel that the interpolation reads: 16 for each output in bicubic mode, 8 in trilinear.
    """

    name = "lower-grid-sample"
    limits = ("grid-sample-cubic", "grid-sample-rank", "grid-sample-volume")
    example = """
        <ir_version: 9, opset_import: ["" : 20]>
        g (float[1,2,4,4] x, float[1,3,3,2] grid) => (float[1,2,3,3] y) {
            y = GridSample<mode="cubic">(x, grid)
        }
    """
    near_miss = example.replace("cubic", "nearest")

    def fix(self, node: ir.Node, op: Builder, context: Context) -> Expr:
        x, grid = op.input(0), op.input(1)
        image = x if attribute(node, "mode") == "nearest" else in_float(x)
        batch, *out, _ = grid.sizes()
        points = in_float(grid).reshape(batch, product(out), len(out))
        taps = [  # the grid lists the last axis first
            _taps(node, op.Gather(points, x.rank - 1 - axis, axis=2), x.dim(axis), image)
            for axis in range(2, x.rank)
        ]
        if attribute(node, "padding_mode") == "zeros":
            image, taps = zero_bordered(image, taps)
        y = interpolate(image, image_numbers(x), taps)
        return y.transpose([0, 2, 1]).reshape(batch, x.dim(1), *out).cast(x.dtype)


def _taps(node: ir.Node, unit: Expr, size: Size, image: Expr) -> list[Tap]:
    aligned, length = attribute(node, "align_corners"), real(unit.op, size).cast(unit.dtype)
    position = (unit + 1) / 2 * (length - 1) if aligned else ((unit + 1) * length - 1) / 2
    taps = []
    for index, weight in taps_round(position, attribute(node, "mode").removeprefix("bi")):
        if attribute(node, "padding_mode") == "border":
            index = clamp(index, 0, size - 1)
        elif attribute(node, "padding_mode") == "reflection":
            index = reflected(index, size, aligned)
        taps.append((index, None if weight is None else weight.cast(image.dtype)))
    return taps
