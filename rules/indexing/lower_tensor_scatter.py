import onnx_ir as ir

from onnxfix.graph import Builder, Expr, attribute
from onnxfix.rewrite import Context, Lowering
from onnxfix.targets.limit import MISSING_OPERATOR

from .._lib import along, at_least, iota, remainder


class LowerTensorScatter(Lowering):
    """Replace TensorScatter with ScatterElements.

    Releases that have TensorScatter take only a linear update of a 4-D cache that is an input and
    an output of the model. The replacement takes any use, but copies the cache on every run.
    """

    name = "lower-tensor-scatter"
    operators = ("TensorScatter",)
    limits = (MISSING_OPERATOR, "tensor-scatter-use")
    example = """
        <ir_version: 12, opset_import: ["" : 24]>
        g (float[2,2,4,3] cache, float[2,2,2,3] update) => (float[2,2,4,3] y)
        <int64[2] starts = {1, 3}> {
            y = TensorScatter<mode="circular">(cache, update, starts)
        }"""
    near_miss = example.replace("circular", "linear").replace("{1, 3}", "{1, 2}")

    def fix(self, node: ir.Node, op: Builder, context: Context) -> Expr:
        cache, update, starts = op.input(0), op.input(1), op.optional_input(2)
        axis = attribute(node, "axis") % cache.rank
        positions = along(iota(op, update.dim(axis)), axis, cache.rank)
        if starts is not None:
            positions += along(starts, 0, cache.rank)
        if attribute(node, "mode") == "circular":
            positions = remainder(positions, at_least(cache.dim(axis), 1))
        return op.ScatterElements(cache, op.Expand(positions, op.Shape(update)), update, axis=axis)
