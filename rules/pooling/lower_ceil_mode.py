import onnx_ir as ir

from onnxfix.graph import Builder, attribute
from onnxfix.graph.operators.windows import windows
from onnxfix.rewrite import Context, Lowering, Replacement


class LowerCeilMode(Lowering):
    """Replace a pool's ceil_mode with end padding where TensorRT would add a window.

    Rounding up can give a last window that starts in the padding. The standard, PyTorch and
    onnxruntime drop it; TensorRT keeps it, so its output is a row and a column too large. The new
    padding gives the right windows at every input size.
    """

    name = "lower-ceil-mode"
    limits = ("pool-ceil-mode",)
    example = """
        g (float[1,2,5,5] x) => (float[1,2,H,W] y) {
            y = MaxPool<kernel_shape=[2,2], strides=[2,2], pads=[1,1,1,1], ceil_mode=1>(x)
        }
    """
    near_miss = example.replace("pads=[1,1,1,1], ", "")

    def fix(self, node: ir.Node, op: Builder, context: Context) -> Replacement:
        x, axes = op.input(0), windows(node)
        before, after = [w.before for w in axes], [w.after for w in axes]
        needed = [w.after if w.size is not None and w.drops_last else w.floor_after for w in axes]
        changes = {"ceil_mode": None, "auto_pad": None}
        if attribute(node, "count_include_pad") and needed != after:
            # The old padding counts towards the mean, and the new must not.
            x = op.Pad(x, [0, 0, *before, 0, 0, *after]) if any(before + after) else x
            extra = [new - old for new, old in zip(needed, after, strict=True)]
            return op.again(x, pads=[0] * len(axes) + extra, count_include_pad=None, **changes)
        return op.again(pads=before + needed, **changes)
