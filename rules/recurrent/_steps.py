"""Parts of a recurrent layer, for the rules that take one apart."""

from collections.abc import Callable, Sequence

import onnx_ir as ir

from onnxfix.graph import Builder, Expr, is_used
from onnxfix.graph.analysis.bounds import bounds
from onnxfix.rewrite import Declined

from .._lib import INT64, folded, in_float, iota

_OPERATORS = "Elu HardSigmoid LeakyRelu Relu Sigmoid Softplus Softsign Tanh ThresholdedRelu"


def given(op: Builder, name: str) -> Expr | None:
    """An optional input in FP32, without its axis of directions."""
    return None if op.optional_input(name) is None else part(op, name)


def part(op: Builder, name: str) -> Expr:
    return folded(op.Gather(in_float(op.input(name)), 0))


def activation(op: Builder, name: str, settings: dict[str, float]) -> Callable[[Expr], Expr]:
    op_type = next((known for known in _OPERATORS.split() if known.lower() == name.lower()), None)
    if op_type is None:
        raise Declined(f"its activation {name} is not an ONNX operator")
    return lambda x: op.call(op_type, x, outputs=1, **settings)[0]


def reversal(op: Builder) -> Callable[[Expr], Expr]:
    """Reverses X or Y in time. ReverseSequence would cost TensorRT a loop or a plugin."""
    x, lengths = op.input(0), op.optional_input("sequence_lens")
    if lengths is None:
        return lambda steps: steps.slice(0, None, None, -1)
    time, lengths = iota(op, x.dim(0)).unsqueeze(1), lengths.cast(INT64)
    source = op.Where(time < lengths, lengths - 1 - time, time)
    rows = source * x.dim(1) + iota(op, x.dim(1))

    def turn(steps: Expr) -> Expr:
        flat = steps.reshape(-1, steps.dim(-1), rest=x.dim(0) * x.dim(1))
        turned = op.Gather(flat, rows)
        return turned.unsqueeze(1) if steps.rank == 4 else turned

    return turn


def scanned(
    op: Builder,
    projected: Expr,
    initial: Sequence[Expr | None],
    step: Callable[..., list[Expr]],
) -> list[Expr | None]:
    """One direction's outputs, Y first. `step(*states, row)` gives the next states, h first.

    `projected` holds a row for each time step. An initial state of None is zeros.
    """
    x, hidden, count = op.input("X"), op.input("R").static_dim(2), len(initial)
    zeros = op.Expand(op.constant(0, projected.dtype), op.vector(x.dim(1), hidden))
    inputs = [*(zeros if state is None else state for state in initial), projected]
    widths = [*[hidden] * count, op.input("R").static_dim(1)]
    if (lengths := op.optional_input("sequence_lens")) is not None:
        running = iota(op, x.dim(0)).unsqueeze(1, 2) < lengths.cast(INT64).unsqueeze(1)
        inputs, widths = [*inputs, running.cast(projected.dtype)], [*widths, 1]
    with_y = is_used(op.node.outputs[0])

    def body(*values: Expr) -> list[Expr]:
        states = step(*values[: count + 1])
        y = states[0]
        if lengths is not None:
            live = values[-1] > 0
            states = [op.Where(live, *pair) for pair in zip(states, values, strict=False)]
            y = op.Where(live, y, 0)
        return [*states, y] if with_y else states

    kind = ir.TensorType(projected.dtype)
    formals = [ir.Value(type=kind, shape=ir.Shape([x.shape[1], width])) for width in widths]
    settings = {"body": op.subgraph(formals, body), "num_scan_inputs": len(inputs) - count}
    results = op.call("Scan", *inputs, outputs=count + with_y, **settings)
    y = results[-1].unsqueeze(1).cast(x.dtype) if with_y else None
    final = results[:count]
    if (
        lengths is not None
        and any(state is not None for state in initial)
        and bounds(lengths.value)[0] < 1
    ):
        # A sequence of no steps ends in zeros, and not in its initial state.
        final = [op.Where(lengths.unsqueeze(1) > 0, state, 0) for state in final]
    return [y, *(state.unsqueeze(0).cast(x.dtype) for state in final)]
