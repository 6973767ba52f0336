import numpy as np
import onnx_ir as ir

from onnxfix.graph import Builder, Expr, constant
from onnxfix.graph.operators.windows import Window, windows
from onnxfix.rewrite import Context, Lowering

from .._lib import Size, along, folded, inside, iota, product, quotient
from .._lib.windows import count


class LowerCol2Im(Lowering):
    """Compute Col2Im (torch's fold) by gathering and summing, one axis at a time.

    TensorRT has no Col2Im. Each pixel gathers the few block elements that land on it, so there is
    no scatter, and no convolution to round values to TF32. The image's size may be dynamic; the
    block's must be constant.
    """

    name = "lower-col2im"
    operators = ("Col2Im",)
    example = """
        <ir_version: 8, opset_import: ["" : 18]>
        g (float[N,8,9] x) => (float[N,2,4,4] y)
        <int64[2] image = {4, 4}, int64[2] block = {2, 2}> {
            y = Col2Im(x, image, block)
        }
    """

    def fix(self, node: ir.Node, op: Builder, context: Context) -> Expr:
        x, image = op.input(0), op.input("image_shape")
        axes = windows(node, op.input("block_shape").numpy().tolist())
        sizes = [_entry(image, i) for i in range(len(axes))]
        kernel = [window.kernel for window in axes]
        blocks = [count(window, size) for window, size in zip(axes, sizes, strict=True)]
        batch, channels = x.dim(0), quotient(x.dim(1), int(np.prod(kernel)))
        # Each axis of the image starts as its block elements times its blocks.
        order = [0, *(1 + i + half * len(axes) for i in range(len(axes)) for half in (0, 1))]
        y = x.reshape(product([batch, channels]), *kernel, *blocks).transpose(order)
        y = y.reshape(batch, channels, *(n * k for n, k in zip(blocks, kernel, strict=True)))
        for window, size, number in zip(axes, sizes, blocks, strict=True):
            y = _overlap_add(y, window, size, number)
        return y


def _entry(vector: Expr, position: int) -> Size:
    entry = vector.op.Gather(vector, [position])
    return entry if (known := constant(entry.value)) is None else int(known.item())


def _overlap_add(x: Expr, window: Window, size: Size, blocks: Size) -> Expr:
    op, overlap = x.op, -(-window.span // window.stride)
    pixel = (iota(op, size) + window.before).unsqueeze(1)
    block = pixel / window.stride - np.arange(overlap)
    offset = pixel - block * window.stride
    element = offset / window.dilation
    lands = inside(block, blocks) & (element < window.kernel)
    lands = lands & op.Equal(element * window.dilation, offset)
    parts = op.Gather(x, folded(op.Where(lands, element * blocks + block, 0)), axis=window.axis)
    parts = op.Where(folded(along(lands, window.axis, x.rank)), parts, 0)
    return op.ReduceSum(parts, axes=[window.axis + 1], keepdims=0)
