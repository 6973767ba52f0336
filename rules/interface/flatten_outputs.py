from collections.abc import Iterator

import onnx_ir as ir

from onnxfix.graph import Builder, all_values, attribute, dims, named_input, parameter, producer
from onnxfix.graph.editing.edit import remove_if_dead
from onnxfix.graph.names import names_of
from onnxfix.rewrite import Context, Declined, Fault, ModelRule, Stage


class FlattenOutputs(ModelRule):
    """Replace an output that is a sequence with one output for each tensor in it.

    An engine binds only tensors. A sequence `y` becomes `y_0`, `y_1` and so on, in its place. Its
    length has to be known before the model runs.
    """

    name = "flatten-outputs"
    blocks_build = True
    stage = Stage.PREPARE
    unsafe = True
    example = """
        g (float[2,3] x) => (seq(float[2,3]) y) { a = Relu(x) y = SequenceConstruct(a, x) }
    """
    near_miss = "g (float[2,3] x) => (float[2,3] y, float[2,3] z) { y = Relu(x) z = Neg(x) }"

    def detect(self, context: Context) -> Iterator[Fault]:
        for value in _sequences(context.model):
            yield Fault(
                f"output {value.name!r} is a sequence, and {context.target} binds only tensors, "
                f"such as {value.name}_0, {value.name}_1",
                value.producer(),
            )

    def fix(self, context: Context) -> None:
        model = context.model
        lengths = {value: _length(value) for value in _sequences(model)}
        wanted = {f"{value.name}_{n}" for value, length in lengths.items() for n in range(length)}
        bound = {value.name for value in (*model.graph.inputs, *model.graph.outputs)}
        if taken := sorted(filter(None, wanted & bound)):
            raise Declined(f"{taken[0]!r} is already an input or output")
        for value in all_values(model.graph):
            if value.name in wanted:
                value.name = names_of(model).values.fresh(f"{value.name}/inner")
        for value, length in lengths.items():
            _flatten(model, value, length)


def _sequences(model: ir.Model) -> list[ir.Value]:
    return [value for value in model.graph.outputs if isinstance(value.type, ir.SequenceType)]


def _length(sequence: ir.Value | None) -> int:
    added = 0
    while step := producer(sequence, "Identity", "SequenceMap", "SequenceInsert", "SequenceErase"):
        added += {"SequenceInsert": 1, "SequenceErase": -1}.get(step.op_type, 0)
        sequence = step.inputs[0]
    node = sequence.producer() if sequence is not None else None
    match node and node.op_type:
        case "SequenceEmpty":
            return added
        case "SequenceConstruct" if node:
            return added + len(node.inputs)
        case "SplitToSequence" if node and (count := _pieces(node)) is not None:
            return added + count
    raise Declined("the sequence's length is only known at run time")


def _pieces(split: ir.Node) -> int | None:
    sizes, shape = dims(named_input(split, "split")), dims(split.inputs[0])
    if sizes:
        return sizes[0]
    length = shape[attribute(split, "axis")] if shape else None
    return None if length is None else int(-(-length // parameter(split, "split", 1)))


def _flatten(model: ir.Model, sequence: ir.Value, length: int) -> None:
    source = sequence.producer()
    assert source is not None
    op = Builder(model, source)
    listed = source.op_type == "SequenceConstruct"
    # The rules for sequences remove SequenceAt afterwards.
    items = (source.inputs[n] if listed else op.SequenceAt(sequence, n) for n in range(length))
    tensors = [op.Identity(item).value for item in items]
    model.graph.append(anchor := ir.Node("", "Identity", [None]))
    op.insert_before(anchor)
    model.graph.remove(anchor)
    for position, tensor in enumerate(tensors):
        tensor.name = f"{sequence.name}_{position}"
    outputs = list(model.graph.outputs)
    position = outputs.index(sequence)
    model.graph.outputs.clear()
    model.graph.outputs.extend([*outputs[:position], *tensors, *outputs[position + 1 :]])
    remove_if_dead([sequence])
