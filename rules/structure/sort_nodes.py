from collections.abc import Iterator

from onnxfix.graph.io.load import repairs_of
from onnxfix.rewrite import Context, Fault, ModelRule, Stage


class SortNodes(ModelRule):
    """Put each node after the nodes that it reads from.

    ONNX requires that order, and hand-edited graphs often lose it. Loading sorts the graph, so a
    model that any rule changes is saved sorted.
    """

    name = "sort-nodes"
    stage = Stage.PREPARE
    changes_arithmetic = False
    example = "g (float[4] x) => (float[4] y) { y = Relu(h) h = Neg(x) }"
    near_miss = "g (float[4] x) => (float[4] y) { h = Neg(x) y = Relu(h) }"

    def detect(self, context: Context) -> Iterator[Fault]:
        if repairs_of(context.model).unsorted:
            yield Fault("the nodes are not in topological order")

    def fix(self, context: Context) -> None:
        repairs_of(context.model).unsorted = False
