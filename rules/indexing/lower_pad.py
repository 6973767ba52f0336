import onnx_ir as ir

from onnxfix.graph import Builder, Expr, attribute
from onnxfix.rewrite import Context, Lowering
from onnxfix.targets.limits.indexing import pads_by_axis

from .._lib import iota, remainder


class LowerPad(Lowering):
    """Split a Pad into a Slice for its negative amounts and a plain Pad or Gather for the rest.

    TensorRT 8 and 10 refuse negative pads, and 8 has neither the `axes` input nor mode "wrap".
    TensorRT-RTX builds them all, but wraps round to the elements that should have been removed.
    """

    name = "lower-pad"
    limits = ("pad-negative", "pad-wrap", "pad-axes")
    example = """
        <ir_version: 9, opset_import: ["" : 19]>
        g (float[4] x) => (float[5] y) <int64[2] pads = {-1, 2}> {
            y = Pad<mode="wrap">(x, pads)
        }"""
    near_miss = example.replace("{-1, 2}", "{0, 1}")

    def fix(self, node: ir.Node, op: Builder, context: Context) -> Expr:
        x, mode = op.input(0), attribute(node, "mode")
        pads, crops = [0] * (2 * x.rank), []
        for given_axis, (before, after) in pads_by_axis(node).items():
            axis = given_axis % x.rank
            if min(before, after) < 0:
                crop = (axis, max(-before, 0), after if after < 0 else None)
                if mode == "constant" and max(before, after) > 0:
                    crops.append(crop)  # it may reach into the padding at the other end
                else:
                    x = x.slice(*crop)
            if mode != "wrap":
                pads[axis], pads[axis + x.rank] = max(before, 0), max(after, 0)
            elif max(before, after) > 0:
                x = _wrapped(x, axis, max(before, 0), max(after, 0))
        if not any(pads):
            return x
        value = attribute(node, "value") if "pads" in node.attributes else op.optional_input(2)
        x = op.Pad(x, pads, value, mode=mode)
        for crop in crops:
            x = x.slice(*crop)
        return x


def _wrapped(x: Expr, axis: int, before: int, after: int) -> Expr:
    size = x.dim(axis)
    # Adding a multiple of the size keeps the positions from being negative.
    positions = iota(x.op, size + before + after) + (size - 1) * before
    return x.op.Gather(x, remainder(positions, size), axis=axis)
