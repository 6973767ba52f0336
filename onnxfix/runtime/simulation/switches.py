"""Changes to tensors that are switched on and off at run time, so one session serves many trials.

Each is an If, so a change that is off costs only a copy.
"""

from collections.abc import Callable, Sequence

import numpy as np
import onnx_ir as ir

from onnxfix.graph.editing.edit import take_over
from onnxfix.runtime.simulation.rounding import Chain

SWITCHES = "onnxfix/switches"

Change = Callable[[Chain, ir.Value], ir.Value]


class Switches:
    """Adds the input SWITCHES, with one boolean for each change, in the order of their adding."""

    def __init__(self, model: ir.Model) -> None:
        self._model, self._count = model, 0
        booleans = ir.TensorType(ir.DataType.BOOL)
        self._input = ir.Value(name=SWITCHES, type=booleans, shape=ir.Shape([None]))
        model.graph.inputs.append(self._input)

    def before(self, node: ir.Node, position: int, changes: Sequence[Change]) -> None:
        """The first of `changes` that is on applies to this operand."""
        chain, value = Chain(self._model), node.inputs[position]
        assert value is not None and node.graph is not None
        node.replace_input_with(position, self._first_of(chain, value, changes))
        node.graph.insert_before(node, chain.nodes)

    def after(self, node: ir.Node, value: ir.Value, change: Change) -> None:
        chain = Chain(self._model)
        assert node.graph is not None
        before = set(value.uses())
        result = self._first_of(chain, value, [change])
        own = [use for use in value.uses() if use not in before]
        node.graph.insert_after(node, chain.nodes)
        take_over(value, result)
        for reader, position in own:
            reader.replace_input_with(position, value)

    def _first_of(self, chain: Chain, value: ir.Value, changes: Sequence[Change]) -> ir.Value:
        if not changes:
            return chain.add("Identity", value)
        switch = chain.add("Gather", self._input, chain.constant(np.int64(self._count)))
        self._count += 1
        on = self._branch(value, changes[0])
        off = self._branch(value, lambda inner, x: self._first_of(inner, x, changes[1:]))
        result = chain.add("If", switch, then_branch=on, else_branch=off)
        result.type = value.type
        return result

    def _branch(self, value: ir.Value, change: Change) -> ir.Graph:
        chain = Chain(self._model)
        result = change(chain, value)
        result.type, result.shape = value.type, None
        return ir.Graph([], [result], nodes=chain.nodes, name=result.name)
