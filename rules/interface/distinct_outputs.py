from collections.abc import Iterator

import onnx_ir as ir

from onnxfix.graph import all_values, opset_of
from onnxfix.graph.io.stamp import record_renames
from onnxfix.graph.names import Namer
from onnxfix.results import Rename
from onnxfix.rewrite import Context, Fault, ModelRule, Stage


class DistinctOutputs(ModelRule):
    """Give a name of its own to an output that is also an input or an earlier output.

    An engine has one binding for each name. TensorRT drops the repeat of an output, and renames
    an input that is also an output to __NAME. The fix copies the tensor to a new output, NAME_1
    for a repeat or NAME_out for an input, in the same position.
    """

    name = "distinct-outputs"
    stage = Stage.PREPARE
    unsafe = True
    example = "g (float[4] x) => (float[4] y, float[4] x) { y = Relu(x) }"
    near_miss = "g (float[4] x) => (float[4] y, float[4] z) { y = Relu(x) z = Identity(x) }"

    def detect(self, context: Context) -> Iterator[Fault]:
        for rename in _plan(context.model):
            is_input = context.model.graph.outputs[rename.position].is_graph_input()
            problem = "is also an input" if is_input else "repeats an earlier one"
            yield Fault(
                f"output {rename.position} ({rename.old!r}) {problem}, and needs a name of its "
                f"own, such as {rename.new!r}"
            )

    def fix(self, context: Context) -> None:
        model, plan = context.model, _plan(context.model)
        for rename in plan:
            value = model.graph.outputs[rename.position]
            copy = ir.Value(name=rename.new, type=value.type, shape=value.shape)
            node = ir.Node("", "Identity", [value], outputs=[copy], version=opset_of(model))
            model.graph.append(node)
            model.graph.outputs[rename.position] = copy
        record_renames(model, plan)


def _plan(model: ir.Model) -> list[Rename]:
    first = {value: position for position, value in reversed(list(enumerate(model.graph.outputs)))}
    clashes = [
        (position, value.name or "", "_out" if value.is_graph_input() else "")
        for position, value in enumerate(model.graph.outputs)
        if first[value] < position or (value.is_graph_input() and value.const_value is None)
    ]
    namer = Namer(value.name for value in all_values(model.graph) if clashes)
    return [
        Rename(position=n, old=old, new=namer.fresh(old + suffix)) for n, old, suffix in clashes
    ]
