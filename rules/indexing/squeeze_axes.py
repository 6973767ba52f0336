import onnx_ir as ir

from onnxfix.errors import Declined
from onnxfix.graph import Builder, Expr
from onnxfix.graph.proto.serialize import DECLARED
from onnxfix.rewrite import Context, Lowering


class SqueezeAxes(Lowering):
    """Write out the axes of a Squeeze on a dynamic shape.

    Without axes, Squeeze removes every dimension that happens to be 1, so its rank could change
    from run to run, and TensorRT 8 and 10 refuse it. The rank that the model declares for the
    result shows which axes were meant, and a warning states that assumption. With no declared
    rank, the node is only reported.
    """

    name = "squeeze-axes"
    limits = ("squeeze-default-axes",)
    example = """
        g (float[N,1,4] x) => (float[M,4] y) {
            both = Concat<axis=0>(x, x)
            y = Squeeze(both)
        }"""
    near_miss = example.replace("[N,", "[2,")

    def fix(self, node: ir.Node, op: Builder, context: Context) -> Expr:
        x, (_, declared) = op.input(0), node.outputs[0].meta.get(DECLARED, (None, None))
        for removed, when in (((1,), "never"), ((1, None), "always")):
            axes = [axis for axis, size in enumerate(x.shape) if size in removed]
            if declared is not None and len(declared) == x.rank - len(axes):
                context.assume(f"the dynamic axes of {x.value.name!r} are {when} 1")
                return x.squeeze(*axes)
        raise Declined(
            "the model does not say which dynamic dimensions are 1. Name the axes in the source "
            "model, as in x.squeeze(1)"
        )
