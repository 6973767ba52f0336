from collections.abc import Iterator

import onnx_ir as ir

from onnxfix.graph import walk
from onnxfix.graph.names import Namer
from onnxfix.rewrite import Context, Fault, ModelRule, Stage


class NameNodes(ModelRule):
    """Give unnamed and duplicate nodes a unique name.

    TensorRT's logs, layer precisions and profiles refer to nodes by name. An unnamed node shows
    as "(Unnamed Layer* 412)", and two of one name cannot be told apart. An unnamed node is
    called after its operator and position, and a duplicate gets a suffix.
    """

    name = "name-nodes"
    stage = Stage.FINISH
    changes_arithmetic = False
    example = "g (float[4] x) => (float[4] y) { [twin] h = Neg(x) [twin] e = Exp(h) y = Relu(e) }"
    near_miss = "g (float[4] x) => (float[4] y) { [negate] h = Neg(x) [rectify] y = Relu(h) }"

    def detect(self, context: Context) -> Iterator[Fault]:
        if count := len(_badly_named(context.model)):
            yield Fault(f"{count} node(s) have no name, or another node's")

    def fix(self, context: Context) -> None:
        namer = Namer(node.name for node in walk(context.model.graph))
        for position, node in _badly_named(context.model):
            node.name = namer.fresh(node.name or f"{node.op_type}_{position}")


def _badly_named(model: ir.Model) -> list[tuple[int, ir.Node]]:
    seen: set[str | None] = {None, ""}
    found = []
    for position, node in enumerate(walk(model.graph)):
        if node.name in seen:
            found.append((position, node))
        seen.add(node.name)
    return found
