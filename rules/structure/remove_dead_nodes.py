from collections.abc import Iterator

from onnxfix.graph.editing.edit import remove_if_dead, unused_values
from onnxfix.rewrite import Context, Fault, ModelRule, Stage


class RemoveDeadNodes(ModelRule):
    """Remove nodes and weights that no output depends on.

    TensorRT parses every node and weight, so one that it does not support fails the build even
    when nothing reads it. Graph inputs stay, whether or not they are used.
    """

    name = "remove-dead-nodes"
    stage = Stage.PREPARE
    changes_arithmetic = False
    example = "g (float[2,2] x) => (float[2,2] y) { unused = Det(x) y = Relu(x) }"
    near_miss = "g (float[2,2] x, float[2] unused) => (float[2,2] y) { y = Relu(x) }"

    def detect(self, context: Context) -> Iterator[Fault]:
        if unused := unused_values(context.model.graph):
            yield Fault(f"nothing reads {len(unused)} tensor(s), such as {unused[0].name!r}")

    def fix(self, context: Context) -> None:
        remove_if_dead(unused_values(context.model.graph))
