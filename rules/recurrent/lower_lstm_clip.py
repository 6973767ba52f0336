from collections.abc import Callable

import onnx_ir as ir

from onnxfix.graph import Builder, Expr, attribute
from onnxfix.graph.operators.recurrence import activation_functions
from onnxfix.rewrite import Context, Declined, Lowering, Replacement

from .._lib import clamp, folded, in_float
from ._steps import activation, given, part, scanned


class LowerLstmClip(Lowering):
    """Spell out an LSTM with clip as a Scan.

    onnxruntime clips the inputs of the four gates. TensorRT also clips the cell state on its way
    to the output, so the two part as soon as the state grows past the bound. The Scan computes
    what onnxruntime does, in FP32.
    """

    name = "lower-lstm-clip"
    limits = ("lstm-clip",)
    example = """
        g (float[5,N,1] x) => (float[5,1,N,1] y)
        <float[1,4,1] w = {0.5, -1, 1, 0.3}, float[1,4,1] r = {0.4, -0.6, 0.2, 0.9}> {
            y = LSTM<hidden_size=1, clip=0.5>(x, w, r)
        }
    """
    near_miss = example.replace(", clip=0.5", "")

    def fix(self, node: ir.Node, op: Builder, context: Context) -> Replacement:
        plain = (attribute(node, name) for name in ("direction", "layout", "input_forget"))
        if tuple(value or None for value in plain) != ("forward", None, None):
            raise Declined("its direction, layout and input_forget must be lowered first")
        if not op.input("X").shape[0]:
            context.assume("the sequence is never empty")
        projected = in_float(op.input("X")) @ folded(part(op, "W").transpose([1, 0]))
        if (bias := given(op, "B")) is not None:
            projected = projected + folded(op.ReduceSum(bias.reshape(2, -1), axes=[0]))
        initial = [given(op, "initial_h"), given(op, "initial_c")]
        return scanned(op, projected, initial, _step(node, op))


def _step(node: ir.Node, op: Builder) -> Callable[..., list[Expr]]:
    gate, candidate, output = (activation(op, *each) for each in activation_functions(node))
    recurrence, hidden = folded(part(op, "R").transpose([1, 0])), op.input("R").static_dim(2)
    bound, peepholes = attribute(node, "clip"), given(op, "P")

    def step(h: Expr, c: Expr, projected: Expr) -> list[Expr]:
        sums = projected + h @ recurrence

        def clipped(position: int, cell: Expr | None) -> Expr:
            start, end = position * hidden, (position + 1) * hidden
            total = sums.slice(1, start, end)
            if cell is not None and peepholes is not None:
                total = total + folded(peepholes.slice(0, start, end)) * cell
            return clamp(total, -bound, bound)

        # The gates come in the order input, output, forget, cell.
        new_c = gate(clipped(2, c)) * c + gate(clipped(0, c)) * candidate(clipped(3, None))
        return [gate(clipped(1, new_c)) * output(new_c), new_c]

    return step
