import onnx_ir as ir

from onnxfix.graph import Builder, Expr, attribute
from onnxfix.rewrite import Context, Lowering
from onnxfix.targets.limit import MISSING_OPERATOR

from .._lib import along
from ._moments import Moments


class LowerGroupNorm(Lowering):
    """Spell out a GroupNormalization or InstanceNormalization that TensorRT lacks.

    TensorRT 8.5 has no GroupNormalization, and InstanceNormalization only up to rank 5 with a
    stored scale and bias. Releases that predate opset 21 expect a scale for each group, not each
    channel, and none normalises groups of a matrix. The statistics are taken in FP32.
    """

    name = "lower-group-norm"
    operators = ("GroupNormalization", "InstanceNormalization")
    limits = (MISSING_OPERATOR, "group-norm-channels", "norm-rank", "instance-norm-plugin")
    example = """
        <ir_version: 10, opset_import: ["" : 21]>
        g (float[N,6] x) => (float[N,6] y)
        <float[6] scale = {1, 2, 0.5, -1, 3, 1}, float[6] bias = {0, 1, 2, 3, 4, 5}> {
            y = GroupNormalization<num_groups=2>(x, scale, bias)
        }
    """
    near_miss = example.replace("[N,6]", "[N,6,3]")

    def fix(self, node: ir.Node, op: Builder, context: Context) -> Expr:
        x, scale, bias = (op.input(position) for position in range(3))
        groups = x.reshape(0, attribute(node, "num_groups", 0), -1)
        y = Moments.of(groups, [2]).normalized(attribute(node, "epsilon")).cast(x.dtype)
        if node.op_type == "GroupNormalization" and op.opset >= 21:
            return y.reshape(*x.sizes()) * along(scale, 1, x.rank) + along(bias, 1, x.rank)
        return (y * along(scale, 1, 3) + along(bias, 1, 3)).reshape(*x.sizes())
