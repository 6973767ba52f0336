"""Repeats a graph's nodes through a builder, with its inputs bound and its constants folded."""

import math
from collections import ChainMap
from collections.abc import Mapping, Sequence

import onnx_ir as ir

from onnxfix.errors import Declined
from onnxfix.graph.analysis.constants import constant, is_constant, scalar, stored
from onnxfix.graph.editing.builder import Builder
from onnxfix.graph.editing.expression import Expr
from onnxfix.graph.labels import operator
from onnxfix.graph.names import names_of
from onnxfix.graph.schemas import attribute, attributes, find_schema, schema
from onnxfix.graph.scopes import subgraphs
from onnxfix.graph.values import HALVES, dims

# Enough for shapes, scales and small tables. A larger constant is cheaper to compute than to store.
_MAX_FOLDED_ELEMENTS = 1024


class Copier:
    """One copy of a body. A value that is neither bound nor made in it stands for itself."""

    def __init__(self, op: Builder, bound: Mapping[ir.Value, Expr | None] | None = None) -> None:
        self.op = op
        self.bound: ChainMap[ir.Value, Expr | None] = ChainMap({}, bound or {})  # type: ignore[arg-type]

    def graph(self, graph: ir.Graph, inputs: Sequence[Expr | None]) -> list[Expr]:
        """Copy the nodes into the builder's current scope, and return the outputs."""
        self.nodes(graph, inputs)
        return [self.required(value) for value in graph.outputs]

    def nodes(self, graph: ir.Graph, inputs: Sequence[Expr | None]) -> None:
        self.bound.update(zip(graph.inputs, inputs, strict=True))
        for value in graph.initializers.values():
            self.bound[value] = self.op.constant(_unshared(value.const_value))
        for node in graph:
            self.node(node)

    def node(self, node: ir.Node) -> None:
        results = self._emit(node, [self.get(value) for value in node.inputs])
        self.bound.update(zip(node.outputs, results, strict=False))

    def get(self, value: ir.Value | None) -> Expr | None:
        if value is None:
            return None
        return self.bound[value] if value in self.bound else self.op(value)

    def required(self, value: ir.Value | None) -> Expr:
        if (found := self.get(value)) is None:
            raise Declined("a required input is missing")
        return found

    def _emit(self, node: ir.Node, inputs: list[Expr | None]) -> Sequence[Expr | None]:
        match operator(node), inputs:
            case "Constant", _ if (tensor := stored(node.outputs[0])) is not None:
                return [self.op.constant(_unshared(tensor))]
            case "Identity", _:
                return inputs
            case "Cast", [Expr() as x] if x.value.dtype == attribute(node, "to"):
                return [x]
            case "CastLike", [Expr() as x, Expr() as like] if "saturate" not in node.attributes:
                return [folded_if_small(x.cast(like.dtype))]
            case "If", [Expr() as condition] if (taken := scalar(condition.value)) is not None:
                return self.graph(attribute(node, "then_branch" if taken else "else_branch"), [])
        results = self._same_node(node, inputs)
        if made := results[0].value.producer():
            made.name = names_of(self.op.model).nodes.fresh(node.name) if node.name else made.name
            made.metadata_props.update(node.metadata_props)
            made.doc_string = node.doc_string or made.doc_string
        return [folded_if_small(result) for result in results]

    def _same_node(self, node: ir.Node, inputs: list[Expr | None]) -> list[Expr]:
        if subgraphs(node):
            return self._with_subgraphs(node, inputs)
        here, there = find_schema(node.op_type, self.op.opset, node.domain), schema(node)
        if there is None or (here is not None and here.since_version == there.since_version):
            results = self.op.again(*inputs, node=node)
        else:
            count = len(node.outputs)
            results = self.op.call(node.op_type, *inputs, outputs=count, **attributes(node))
        for old, new in zip(node.outputs, results, strict=False):
            new.value.type = new.value.type or old.type
            if there is None:
                new.value.shape = old.shape
        return results

    def _with_subgraphs(self, node: ir.Node, inputs: list[Expr | None]) -> list[Expr]:
        copied = [
            ir.AttrGraph(attr.name, self._subgraph(attr.value, _body_inputs(attr.value, inputs)))
            if attr.type == ir.AttributeType.GRAPH
            else attr
            for attr in node.attributes.values()
        ]
        template = ir.Node(node.domain, node.op_type, [], copied, num_outputs=len(node.outputs))
        results = self.op.again(*inputs, node=template)
        for old, new in zip(node.outputs, results, strict=True):
            new.value.type = new.value.type or old.type
        return results

    def _subgraph(self, graph: ir.Graph, inputs: list[ir.Value]) -> ir.Graph:
        inner = Copier(self.op, self.bound)
        return self.op.subgraph(inputs, lambda *bound: inner.graph(graph, bound))


def folded_if_small(result: Expr) -> Expr:
    """An initializer in place of a small computed constant; anything else as it is.

    16-bit floats are left too: their rounding would count against the rewrite in verification.
    """
    value, shape = result.value, dims(result.value)
    if stored(value) is not None or not is_constant(value) or value.dtype in HALVES:
        return result
    if math.prod(size or 1 for size in shape or ()) > _MAX_FOLDED_ELEMENTS:
        return result
    array = constant(value)
    if array is None or array.size > _MAX_FOLDED_ELEMENTS:
        return result
    return result.op.constant(ir.Tensor(array, value.dtype))


def fresh_input(like: ir.Value) -> ir.Value:
    """Named dimensions are left out: in another copy they stand for other sizes."""
    shape = dims(like)
    return ir.Value(
        name=like.name, type=like.type, shape=None if shape is None else ir.Shape(shape)
    )


def _body_inputs(body: ir.Graph, outer: list[Expr | None]) -> list[ir.Value]:
    """Fresh inputs for a copy of `body`. The standard's own bodies leave theirs untyped."""
    inputs = [fresh_input(value) for value in body.inputs]
    for value, source in zip(inputs, outer, strict=False):
        if value.type is None and source is not None:
            value.type = source.value.type
    return inputs


def _unshared(tensor: ir.TensorProtocol | None) -> ir.TensorProtocol:
    """A tensor carries its initializer's name, so two initializers cannot hold the same object."""
    assert tensor is not None
    if tensor.dtype == ir.DataType.STRING:
        raise Declined("it holds strings")
    return ir.Tensor(tensor.numpy(), tensor.dtype)
