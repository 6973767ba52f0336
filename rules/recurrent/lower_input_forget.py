import onnx_ir as ir

from onnxfix.graph import Builder, Expr, attribute
from onnxfix.graph.operators.recurrence import activations
from onnxfix.rewrite import Context, Declined, Lowering, Replacement

from .._lib import folded

# For each input that holds gates, how many. They come in the order input, output, forget, cell.
_GATES = {1: 4, 2: 4, 3: 8, 7: 3}


class LowerInputForget(Lowering):
    """Give an LSTM with coupled gates a forget gate of its own.

    TensorRT refuses input_forget=1, where the forget gate is 1 minus the input gate. Since
    1 - sigmoid(z) = sigmoid(-z), the input gate's weights, negated, make that gate. Gates with an
    activation that lacks this symmetry are declined.
    """

    name = "lower-input-forget"
    limits = ("lstm-input-forget",)
    example = """
        g (float[5,N,1] x) => (float[5,1,N,1] y)
        <float[1,4,1] w = {0.5, -1, 1, 0.3}, float[1,4,1] r = {0.4, -0.6, 0.2, 0.9}> {
            y = LSTM<hidden_size=1, input_forget=1>(x, w, r)
        }
    """
    near_miss = example.replace("input_forget=1", "input_forget=0")

    def fix(self, node: ir.Node, op: Builder, context: Context) -> Replacement:
        directions = 2 if attribute(node, "direction") == "bidirectional" else 1
        if not all(_is_symmetric(node, direction) for direction in range(directions)):
            raise Declined("its gates' activation f does not satisfy 1 - f(z) = f(-z)")
        hidden = op.input("R").static_dim(2)
        inputs = [
            _coupled(op(value), _GATES[position], hidden) if value and position in _GATES else value
            for position, value in enumerate(node.inputs)
        ]
        return op.again(*inputs, input_forget=None)


def _is_symmetric(node: ir.Node, direction: int) -> bool:
    settings = activations(node, direction)
    name, beta = settings["activations"][0].lower(), (settings["activation_beta"] or [0.5])[0]
    return name == "sigmoid" or (name == "hardsigmoid" and beta == 0.5)


def _coupled(weights: Expr, count: int, hidden: int) -> Expr:
    gates = [weights.slice(1, gate * hidden, (gate + 1) * hidden) for gate in range(count)]
    for forget in range(2, count, 4):
        gates[forget] = -gates[forget - 2]
    return folded(weights.op.Concat(*gates, axis=1))
