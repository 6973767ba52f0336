from collections.abc import Callable

import onnx_ir as ir

from onnxfix.graph import Builder, Expr, attribute, attributes, is_used
from onnxfix.graph.operators.recurrence import activations
from onnxfix.rewrite import Context, Declined, Lowering, Replacement

from .._lib import folded
from ._steps import reversal

_SHARED_INPUTS = (0, 4)  # X and sequence_lens; the others have an entry for each direction


class LowerRecurrentDirection(Lowering):
    """Run each direction of a recurrent layer as a forward layer of its own.

    TensorRT refuses a bidirectional layer whose directions have different activations. The
    reverse direction becomes a forward one between two reversals, each sequence within its own
    length. That also prepares an LSTM with clip for lower-lstm-clip.
    """

    name = "lower-recurrent-direction"
    limits = ("recurrent-mixed-activations", "lstm-clip")
    example = """
        g (float[5,N,2] x) => (float[5,2,N,1] y)
        <float[2,1,2] w = {0.5, -1, 1, 0.3}, float[2,1,1] r = {0.4, -0.6}> {
            y = RNN<hidden_size=1, direction="bidirectional", activations=["Tanh","Relu"]>(x, w, r)
        }
    """
    near_miss = example.replace("Relu", "Tanh")

    def detect(self, node: ir.Node, context: Context) -> str | None:
        return None if attribute(node, "direction") == "forward" else super().detect(node, context)

    def fix(self, node: ir.Node, op: Builder, context: Context) -> Replacement:
        if attribute(node, "layout"):
            raise Declined("its layout must be lowered first")
        if attribute(node, "direction") == "reverse":
            return _one_way(node, op, 0, backwards=True)
        pairs = zip(_one_way(node, op, 0, False), _one_way(node, op, 1, True), strict=True)
        return [op.Concat(*pair, axis=int(i == 0)) for i, pair in enumerate(pairs)]


def _one_way(node: ir.Node, op: Builder, direction: int, backwards: bool) -> list[Expr]:
    _, *others = (
        value
        if value is None or position in _SHARED_INPUTS
        else folded(op(value).slice(0, direction, direction + 1))
        for position, value in enumerate(node.inputs)
    )
    turn: Callable[[Expr], Expr] = reversal(op) if backwards else lambda steps: steps
    settings = attributes(node) | activations(node, direction) | {"direction": None}
    count = len(node.outputs)
    y, *states = op.call(node.op_type, turn(op.input(0)), *others, outputs=count, **settings)
    return [turn(y) if is_used(node.outputs[0]) else y, *states]
