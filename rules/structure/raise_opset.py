from collections.abc import Iterator

from onnxfix.graph import opset_of
from onnxfix.graph.opset.upgrade import raise_opset
from onnxfix.rewrite import Context, Declined, Fault, ModelRule, Stage


class RaiseOpset(ModelRule):
    """Raise the opset to the lowest that another rewrite needs.

    LayerNormalization needs opset 17 and RMSNormalization 23. Every node whose spelling or
    meaning changed on the way is converted, in subgraphs too. A model that needs no newer
    operator keeps its opset. This rule is implied by any --select.
    """

    name = "raise-opset"
    stage = Stage.PREPARE
    example = """
        <ir_version: 4, opset_import: ["" : 8]>
        g (float[2,8] x) => (float[2,8] y) { e = Erfc(x) y = Clip<min=0.5>(e) }
    """
    near_miss = """
        <ir_version: 4, opset_import: ["" : 9]>
        g (float[2,8] x) => (float[2,8] y) { e = Erfc(x) y = Clip<min=0.5>(e) }
    """

    def detect(self, context: Context) -> Iterator[Fault]:
        if context.needed_opset is not None:
            opset, op_type = context.needed_opset
            yield Fault(
                f"{op_type} needs opset {opset}, and the model has {opset_of(context.model)}"
            )

    def fix(self, context: Context) -> None:
        assert context.needed_opset is not None
        opset, highest = context.needed_opset[0], context.target.highest_opset
        if highest is not None and opset > highest:
            raise Declined(f"{context.target} stops at opset {highest}")
        raise_opset(context.model, opset)
