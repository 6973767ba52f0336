import onnx_ir as ir

from onnxfix.graph import Builder, Expr, attribute, is_constant, producer
from onnxfix.graph.dimensions import sizes_of
from onnxfix.rewrite import Context, Declined, Lowering

from ._elements import elements, position_in


class LowerSequenceReads(Lowering):
    """Replace SequenceAt, SequenceLength and ConcatFromSequence with tensor operators.

    TensorRT has no sequences. One of constant length is a list of ordinary tensors; a position
    that is only known at run time needs them all to have one shape. A sequence that splits a
    dynamic axis is indexed by slicing the tensor that was split.
    """

    name = "lower-sequence-reads"
    operators = ("SequenceAt", "SequenceLength", "ConcatFromSequence")
    example = """
        g (float[2,3] a, float[2,4] b) => (float[2,7] y) {
            both = SequenceConstruct(a, b)
            y = ConcatFromSequence<axis = 1>(both)
        }
    """
    near_miss = (
        "g (seq(float[2,3]) all) => (float[2,N] y) { y = ConcatFromSequence<axis = 1>(all) }"
    )

    def fix(self, node: ir.Node, op: Builder, context: Context) -> Expr:
        split = producer(node.inputs[0], "SplitToSequence")
        if split is not None and node.op_type != "ConcatFromSequence":
            return _read_split(node, split, op)
        items = elements(op.input(0))
        if node.op_type == "SequenceLength":
            return op.constant(len(items), ir.DataType.INT64)
        if not items:
            raise Declined("the sequence is empty")
        if node.op_type == "SequenceAt":
            return _pick(op, items, op.input("position"))
        axis = attribute(node, "axis")
        if attribute(node, "new_axis"):
            items = [item.unsqueeze(axis) for item in items]
        return op.Concat(*items, axis=axis)


def _pick(op: Builder, items: list[Expr], position: Expr) -> Expr:
    if is_constant(position.value):
        return items[position_in(position, len(items))]
    first, *others = (sizes_of(item.value) for item in items)
    if first is None or None in first or any(other != first for other in others):
        raise Declined(
            "its position is only known at run time, and the elements' shapes may differ"
        )
    stacked = op.Concat(*(item.unsqueeze(0) for item in items), axis=0)
    return op.Gather(stacked, _from_start(position, len(items)))


def _read_split(node: ir.Node, split: ir.Node, op: Builder) -> Expr:
    data, axis = op(split.inputs[0]), attribute(split, "axis")
    chunk = op(split.inputs[1]) if len(split.inputs) > 1 and split.inputs[1] else None
    if chunk is not None and chunk.rank != 0:
        raise Declined("the number of pieces is only known at run time")
    size = op.Gather(op.Shape(data), axis)
    step = 1 if chunk is None else chunk.cast(ir.DataType.INT64)
    length = size if chunk is None else (size + step - 1) / step
    if node.op_type == "SequenceLength":
        return length
    index = _from_start(op.input("position"), length)
    if chunk is not None:
        return data.slice(axis, index * step, (index + 1) * step)
    return op.Gather(data, index.unsqueeze(0) if attribute(split, "keepdims") else index, axis=axis)


def _from_start(position: Expr, length: int | Expr) -> Expr:
    index = position.cast(ir.DataType.INT64).squeeze(*range(position.rank))
    if is_constant(position.value):
        return index + length if position.numpy().item() < 0 else index
    return position.op.Where(index < 0, index + length, index)
