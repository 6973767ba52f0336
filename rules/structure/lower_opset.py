from collections.abc import Iterator

from onnxfix.graph import opset_of
from onnxfix.graph.opset.downgrade import lower_opset
from onnxfix.rewrite import Context, Fault, ModelRule, Stage


class LowerOpset(ModelRule):
    """Lower the opset to the highest that the target documents.

    A parser does not refuse a newer opset: it reads each node as the opset it knows would spell
    it, and overlooks newer inputs and attributes. Every node that changed on the way is
    converted, in subgraphs too, after the other rules have removed newer operators. If a node
    has no older form, the opset stays and a warning names the node.
    """

    name = "lower-opset"
    stage = Stage.FINISH
    severity = "warning"
    example = """
        <ir_version: 8, opset_import: ["" : 18]>
        g (float[2,7] x) => (float[2,4] y, float[2,3] z) { y, z = Split<axis=1, num_outputs=2>(x) }
    """
    near_miss = "g (float[2,8] x) => (float[2,4] y, float[2,4] z) { y, z = Split<axis=1>(x) }"

    def detect(self, context: Context) -> Iterator[Fault]:
        opset, highest = opset_of(context.model), context.target.highest_opset
        if highest is not None and opset > highest:
            yield Fault(f"{context.target} stops at opset {highest}, and the model has {opset}")

    def fix(self, context: Context) -> None:
        assert context.target.highest_opset is not None
        lower_opset(context.model, context.target.highest_opset)
