import onnx_ir as ir

from onnxfix.graph import Builder, Expr
from onnxfix.rewrite import Context, Lowering

from ._elements import construct, elements, position_in


class LowerSequenceEdits(Lowering):
    """Carry out SequenceInsert and SequenceErase while rewriting.

    TensorRT has no sequences. When the length and the positions are constant, every element is an
    ordinary tensor, and the sequence goes once its readers are lowered. It may have up to 1,024
    elements.
    """

    name = "lower-sequence-edits"
    operators = ("SequenceInsert", "SequenceErase")
    example = """
        g (float[2] a, float[3] b) => (float[5] y) {
            one = SequenceConstruct(a)
            two = SequenceInsert(one, b)
            y = ConcatFromSequence<axis = 0>(two)
        }
    """
    near_miss = """
        g (seq(float[2]) one, float[2] b) => (float[N] y) {
            two = SequenceInsert(one, b)
            y = ConcatFromSequence<axis = 0>(two)
        }
    """

    def fix(self, node: ir.Node, op: Builder, context: Context) -> Expr:
        items, position = elements(op.input(0)), op.optional_input("position")
        if node.op_type == "SequenceInsert":
            index = len(items) if position is None else position_in(position, len(items), True)
            items.insert(index, op.input("tensor"))
        else:
            del items[position_in(op.constant(-1) if position is None else position, len(items))]
        return construct(op, items, op.input(0))
