import numpy as np
import onnx_ir as ir

from onnxfix.graph import Builder, Expr, attribute, constant
from onnxfix.graph.operators.resizing import sizes_of, transformation
from onnxfix.rewrite import Context, Declined, Lowering
from onnxfix.targets.limit import violations

from .._lib import FLOAT, INT64, Size, along, clamp, folded, in_float, inside, iota, real
from .._lib.interpolation import cubic, tent
from .._lib.resampling import nearest_pixel
from ._resize import Stretch, stretches

_REACH = {"linear": 1, "cubic": 2}
_INNER_AXES = {"linear": 3, "cubic": 2}
# No other spelling of the Resize gets round these.
_BY_PLACE = ("resize-after-control-flow",)


class LowerResize(Lowering):
    """Compute a Resize that TensorRT lacks with gathers and weights, one axis at a time.

    This covers antialiasing, aspect ratio policies, half_pixel_symmetric, tf_crop_and_resize,
    tf_half_pixel_for_nn, interpolation along outer axes (NHWC) and label maps of integers. With
    static sizes the indices and weights are constants; otherwise the engine computes them. The
    work grows with the filter's width. Where a plain Resize does the same, that is used instead.

    TensorRT-RTX also needs it for a 1-D, 3-D or cubic Resize of a dynamic axis anywhere after an
    If, a Loop or an RNN, as in speech models.

    Interpolated integers are declined: the standard leaves their rounding open.
    """

    name = "lower-resize"
    limits = (
        *_BY_PLACE,
        "resize-antialias",
        "resize-aspect-ratio",
        "resize-axes",
        "resize-integers",
        "resize-old-nearest",
        "resize-outer-axes",
        "resize-outer-cubic",
        "resize-tf-interpolation",
        "resize-transformation",
    )
    example = """
        <ir_version: 8, opset_import: ["" : 18]>
        g (float[1,2,8,8] x) => (float[1,2,3,3] y) <int64[4] sizes = {1, 2, 3, 3}> {
            y = Resize<mode="linear", antialias=1>(x, , , sizes)
        }
    """
    near_miss = example.replace("antialias=1", "antialias=0")

    def fix(self, node: ir.Node, op: Builder, context: Context) -> Expr:
        x, nearest = op.input(0), attribute(node, "mode") == "nearest"
        if not nearest and not x.dtype.is_floating_point():
            raise Declined("runtimes round interpolated integers differently; resize floats")
        axes = stretches(node, op)
        # TensorRT gathers no 8-bit integers, and float32 holds them all.
        y = x if nearest and (x.dtype.is_floating_point() or x.dtype.itemsize > 2) else in_float(x)
        # If it breaks no limit, it is plain already, and was sent here to cure an engine.
        broken = {limit.name for limit in violations(node, context.target)}
        may_stay = y.dtype.is_floating_point() and broken and broken.isdisjoint(_BY_PLACE)
        if may_stay and (plain := _plain(node, y, axes)) is not None:
            return plain.cast(x.dtype)
        positions = {s.axis: folded(s.positions(transformation(node))) for s in axes}
        for stretch in sorted(axes, key=lambda s: s.known_scale or 1):  # shrink first
            y = (_pick if nearest else _blend)(node, y, stretch, positions[stretch.axis])
        for stretch in (stretch for stretch in axes if stretch.crop is not None):
            where = positions[stretch.axis]
            outside = (where < 0) | (where > real(op, stretch.size) - 1)
            outside = folded(along(outside, stretch.axis, x.rank))
            if (known := constant(outside.value)) is None or known.any():
                y = op.Where(outside, attribute(node, "extrapolation_value"), y)
        return y.cast(x.dtype)


def _plain(node: ir.Node, x: Expr, axes: list[Stretch]) -> Expr | None:
    """TensorRT's own Resize, if what it lacks makes no difference here."""
    mode, mapping = attribute(node, "mode"), transformation(node)
    rounding, scales = attribute(node, "nearest_mode"), [s.known_scale or 0.0 for s in axes]
    whole = all(scale >= 1 and scale.is_integer() for scale in scales)
    if mapping == "tf_half_pixel_for_nn" and (mode, rounding, whole) == ("nearest", "floor", True):
        mapping, rounding = "asymmetric", "floor"
    if mapping.startswith("tf_") or rounding is None:
        return None
    if attribute(node, "antialias") and min(scales, default=1) < 1:
        return None
    if any(s.axis < x.rank - _INNER_AXES.get(mode, x.rank) for s in axes):
        return None
    if mode == "linear" and attribute(node, "exclude_outside"):
        return None
    policy = attribute(node, "keep_aspect_ratio_policy", "stretch")
    if not (whole or (sizes_of(node) and policy == "stretch") or all(map(_is_ratio, axes))):
        return None
    new_sizes = {stretch.axis: stretch.new_size for stretch in axes}
    sizes = x.op.vector(*(new_sizes.get(axis, x.dim(axis)) for axis in range(x.rank)))
    omitted = None if x.op.opset >= 13 else np.zeros(0, np.float32)
    return x.op.Resize(
        x,
        omitted,
        omitted,
        sizes,
        mode=mode,
        coordinate_transformation_mode=mapping.removesuffix("_symmetric"),
        nearest_mode=rounding,
        cubic_coeff_a=attribute(node, "cubic_coeff_a"),
        exclude_outside=attribute(node, "exclude_outside"),
    )


def _is_ratio(stretch: Stretch) -> bool:
    """Whether the scale is just the ratio of the sizes, with nothing lost to rounding them."""
    size, new_size = stretch.size, stretch.new_size
    if not isinstance(size, int) or not isinstance(new_size, int) or not size:
        return False
    return float(np.float32(new_size / size)) == stretch.known_scale


def _pick(node: ir.Node, x: Expr, stretch: Stretch, position: Expr) -> Expr:
    index = nearest_pixel(node, position, stretch.scale)
    return x.op.Gather(x, folded(clamp(index, 0, stretch.size - 1)), axis=stretch.axis)


def _blend(node: ir.Node, x: Expr, stretch: Stretch, position: Expr) -> Expr:
    op, mode, axis = x.op, attribute(node, "mode"), stretch.axis
    shrink = op.Min(stretch.scale, 1) if attribute(node, "antialias") else op.constant([1], FLOAT)
    reach = _REACH[mode] / shrink
    count: Size = op.Ceil(2 * reach).cast(INT64)
    if (known := constant(op.vector(count).value)) is not None:
        count = int(known.item())
    pixels = (op.Floor(position - reach).cast(INT64) + 1).unsqueeze(1) + iota(op, count)
    distance = (pixels.cast(FLOAT) - position.unsqueeze(1)) * shrink
    a = attribute(node, "cubic_coeff_a")
    weights = tent(distance) if mode == "linear" else cubic(distance, a)
    if attribute(node, "exclude_outside"):
        weights = op.Where(inside(pixels, stretch.size), weights, 0)
    weights = weights / op.ReduceSum(weights, axes=[1])
    taps = op.Gather(x, folded(clamp(pixels, 0, stretch.size - 1)), axis=axis)
    weighted = taps * folded(along(weights.cast(x.dtype), axis, x.rank))
    return op.ReduceSum(weighted, axes=[axis + 1], keepdims=0)
