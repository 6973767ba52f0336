import onnx_ir as ir

from onnxfix.graph import Builder, Expr, attribute, walk
from onnxfix.graph.editing.copying import Copier
from onnxfix.graph.operators.branches import is_container
from onnxfix.rewrite import Context, Declined, Lowering

from ._elements import construct, elements

MAX_NODES = 4096


class LowerSequenceMap(Lowering):
    """Repeat the body of a SequenceMap for each element of a sequence of constant length.

    TensorRT has no sequences. The result may have up to 4,096 nodes.
    """

    name = "lower-sequence-map"
    operators = ("SequenceMap",)
    example = """
        g (float[2] a, float[3] b) => (float[5] y) {
            both = SequenceConstruct(a, b)
            mapped = SequenceMap(both) <body = f (float[N] x) => (float[N] z) { z = Exp(x) }>
            y = ConcatFromSequence<axis = 0>(mapped)
        }
    """
    near_miss = """
        g (seq(float[2]) all) => (float[K] y) {
            mapped = SequenceMap(all) <body = f (float[N] x) => (float[N] z) { z = Exp(x) }>
            y = ConcatFromSequence<axis = 0>(mapped)
        }
    """

    def fix(self, node: ir.Node, op: Builder, context: Context) -> list[Expr]:
        body: ir.Graph = attribute(node, "body")
        length = len(elements(op.input(0)))
        if length * sum(1 for _ in walk(body)) > MAX_NODES:
            raise Declined(f"its {length} elements would make more than {MAX_NODES} nodes")
        inputs = [op(value) for value in node.inputs]
        columns = [elements(x) if is_container(x.value) else [x] * length for x in inputs]
        if any(len(column) != length for column in columns):
            raise Declined("its sequences differ in length")
        rows = [Copier(op).graph(body, arguments) for arguments in zip(*columns, strict=True)]
        return [
            construct(op, [row[position] for row in rows], op(value))
            for position, value in enumerate(body.outputs)
        ]
