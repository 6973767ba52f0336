import onnx_ir as ir

from onnxfix.graph import Builder, Expr, attribute
from onnxfix.graph.operators.windows import Window, windows
from onnxfix.rewrite import Context, Lowering
from onnxfix.targets import Target
from onnxfix.targets.capabilities import NO_UNEVEN_PADS_IN_3D_DECONVOLUTION

from .._lib import Size, along, at_least, quotient

_IMPLICIT = dict.fromkeys(("auto_pad", "output_shape", "output_padding", "pads"))


class LowerConvTranspose(Lowering):
    """Spell out how a ConvTranspose crops its result.

    With output_shape, TensorRT crops an odd excess on the other side from the standard, which
    shifts the image by a pixel with no warning. With auto_pad, it ignores output_shape and
    output_padding. The rewrite gives explicit pads, or, where those cannot say it or TensorRT 8.5
    may refuse them, an uncropped ConvTranspose and a Slice.
    """

    name = "lower-conv-transpose"
    limits = ("conv-transpose-crop", "conv-transpose-growth", "conv-transpose-asymmetric")
    example = """
        g (float[1,1,3,3] x) => (float[1,1,6,6] y)
        <float[1,1,3,3] w = {1, 2, 3, 4, 5, 6, 7, 8, 9}> {
            y = ConvTranspose<strides=[2,2], output_shape=[6,6]>(x, w)
        }
    """
    near_miss = example.replace("output_shape=[6,6]", "pads=[1,1,0,0]")

    def fix(self, node: ir.Node, op: Builder, context: Context) -> Expr:
        x, axes = op.input(0), windows(node)
        crops = [_crop(node, window, x.dim(window.axis), len(axes)) for window in axes]
        pads = [before for before, _ in crops] + [after for _, after in crops]
        if _takes_pads(pads, context.target):
            return op.again(node=node, **_IMPLICIT | {"pads": pads})[0]
        y = op.again(x, op.input(1), None, **_IMPLICIT)[0]
        growth = [at_least(-after, 0) for _, after in crops]
        if any(amount != 0 for amount in growth):
            y = op.Pad(y, op.vector(*[0] * (x.rank + 2), *growth))
        for window, (before, after) in zip(axes, crops, strict=True):
            if (before, after) != (0, 0):
                y = y.slice(window.axis, before, _uncropped(window, x.dim(window.axis)) - after)
        bias = op.optional_input("B")
        return y if bias is None else y + along(bias, 1, x.rank)


def _uncropped(window: Window, size: Size) -> Size:
    return (size - 1) * window.stride + window.span


def _crop(node: ir.Node, window: Window, size: Size, rank: int) -> tuple[Size, Size]:
    """How much of the full result goes at each end. A negative amount adds zeros."""
    from_end = window.axis - 2 - rank
    extra = (attribute(node, "output_padding") or [0] * rank)[from_end]
    if shape := attribute(node, "output_shape"):
        excess = _uncropped(window, size) + extra - shape[from_end]
    elif window.same:
        excess = max(window.span + extra - window.stride, 0)
    else:
        return window.before, window.after - extra
    before = quotient(at_least(excess, 0) + int(window.auto_pad != "SAME_UPPER"), 2)
    return before, excess - before - extra


def _takes_pads(pads: list[Size], target: Target) -> bool:
    if not all(isinstance(pad, int) and pad >= 0 for pad in pads):
        return False
    return (
        len(pads) != 6
        or pads[:3] == pads[3:]
        or not target.includes(NO_UNEVEN_PADS_IN_3D_DECONVOLUTION)
    )
