"""Measures tensors inside the graph, so that a run returns a few numbers for each."""

from collections import defaultdict
from collections.abc import Iterable

import numpy as np
import onnx_ir as ir

from onnxfix.graph import Builder, attribute, operator, opset_of, subgraphs
from onnxfix.graph.names import names_of
from onnxfix.graph.traits import CONTROL_FLOW
from onnxfix.runtime.simulation.rounding import Chain, bare_node

PEAKS = "onnxfix/peaks"
SKETCH = "onnxfix/sketch/"
_SKETCH_SIZE = 1021  # a prime, so that the stride seldom lines up with a channel
_FIRST_OPSET_WITH_STEPS = 10
_FLOAT = ir.DataType.FLOAT


class Probes:
    """Adds outputs to a model whose floats are all FP32."""

    def __init__(self, model: ir.Model) -> None:
        self._model = model
        self._constants: dict[tuple[int, ...], ir.Value] = {}
        self._peaks: dict[ir.Graph | None, list[tuple[ir.Value, ir.Value]]] = defaultdict(list)

    def add_peaks(self, values: Iterable[ir.Value]) -> list[ir.Value]:
        """Add the output PEAKS, and return the values whose largest magnitudes it lists.

        For a value in a loop it is the largest of all iterations, and in a branch not taken, zero.
        """
        for value in values:
            chain = _Chain(self._model, value)
            flat = chain.add("Reshape", value, self._vector(-1))
            self._peaks[value.graph].append((value, chain.add("ReduceMax", chain.add("Abs", flat))))
            chain.insert()
        measured, vector = self._collect(self._model.graph)
        if vector is not None:
            _export(self._model.graph, vector, PEAKS)
        return measured

    def add_sketches(self, values: Iterable[ir.Value]) -> None:
        """For each value of the main graph, add an output with evenly spread elements of it."""
        if opset_of(self._model) < _FIRST_OPSET_WITH_STEPS:
            return
        for value in (value for value in values if value.graph is self._model.graph):
            chain = _Chain(self._model, value)
            flat = chain.add("Reshape", value, self._vector(-1))
            size, zero = chain.add("Shape", flat), self._vector(0)
            step = chain.add(
                "Add", chain.add("Div", size, self._vector(_SKETCH_SIZE)), self._vector(1)
            )
            sketch = chain.add("Slice", flat, zero, size, zero, step)
            chain.insert()
            _export(self._model.graph, sketch, f"{SKETCH}{value.name}")

    def _collect(self, graph: ir.Graph) -> tuple[list[ir.Value], ir.Value | None]:
        measured = [value for value, _ in self._peaks[graph]]
        parts = [peak for _, peak in self._peaks[graph]]
        for node in [node for node in graph if operator(node) in CONTROL_FLOW]:
            for body in subgraphs(node):
                inner, vector = self._collect(body)
                if vector is not None:
                    measured += inner
                    parts.append(self._hoist(node, body, vector, len(inner)))
        if not parts:
            return [], None
        graph.append(joined := bare_node(self._model, "Concat", *parts, axis=0))
        return measured, joined.outputs[0]

    def _hoist(self, node: ir.Node, body: ir.Graph, vector: ir.Value, length: int) -> ir.Value:
        """Pass a vector out of a subgraph."""
        _export(body, vector)
        zeros = np.zeros(length, np.float32)
        for other in (branch for branch in subgraphs(node) if branch is not body):
            other.append(filler := bare_node(self._model, "Constant", value=ir.Tensor(zeros)))
            _export(other, filler.outputs[0])
        for name in ("scan_output_axes", "scan_output_directions"):
            if name in node.attributes:
                node.attributes[name] = ir.AttrInt64s(name, [*attribute(node, name), 0])
        node.resize_outputs(len(node.outputs) + 1)
        result = node.outputs[-1]
        result.name, result.type = names_of(self._model).values.fresh(PEAKS + "/inner"), vector.type
        if node.op_type == "If":
            return result
        op = Builder(self._model, node)
        rows = op.Concat(op(result).reshape(-1, length), op.constant(zeros[None]), axis=0)
        largest = op.ReduceMax(rows, axes=[0], keepdims=0)
        assert node.graph is not None
        node.graph.insert_after(node, [n for v in op.insert_before(node) if (n := v.producer())])
        return largest.value

    def _vector(self, *items: int) -> ir.Value:
        if items not in self._constants:
            node = bare_node(self._model, "Constant", value=ir.Tensor(np.array(items, np.int64)))
            self._model.graph.insert_before(self._model.graph[0], node)
            self._constants[items] = node.outputs[0]
        return self._constants[items]


class _Chain(Chain):
    """Nodes that run as soon as a value exists, so that it need not be kept."""

    def __init__(self, model: ir.Model, value: ir.Value) -> None:
        super().__init__(model)
        self._value = value

    def insert(self) -> None:
        graph, source = self._value.graph, self._value.producer()
        assert graph is not None
        if source is None:
            graph.extend(self.nodes)
        else:
            graph.insert_after(source, self.nodes)


def _export(graph: ir.Graph, value: ir.Value, name: str | None = None) -> None:
    value.name, value.type, value.shape = (
        name or value.name,
        ir.TensorType(_FLOAT),
        ir.Shape([None]),
    )
    graph.outputs.append(value)
