"""Builds the nodes that replace others, so that a rewrite reads like its formula."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from onnxfix.errors import Declined
from onnxfix.graph.editing.edit import remove_if_dead, take_over
from onnxfix.graph.editing.expression import Expr
from onnxfix.graph.editing.order import note_new_nodes
from onnxfix.graph.editing.spelling import UNROUNDED, literal, spell
from onnxfix.graph.inference.shapes import infer_node
from onnxfix.graph.labels import label
from onnxfix.graph.names import names_of
from onnxfix.graph.schemas import attributes, named_input, opset_of
from onnxfix.graph.values import dims
from onnxfix.graph.walks import forget

FIRST_IR_WITH_FREE_INITIALIZERS = 4
BUILT = "built"
"""In `Node.meta` of the nodes that a rewrite made."""


class NeedsOpset(Exception):
    """A call has no spelling below `opset`."""

    def __init__(self, opset: int, op_type: str) -> None:
        super().__init__(f"{op_type} needs opset {opset}")
        self.opset, self.op_type = opset, op_type


class Builder:
    """Makes nodes: `op.ReduceMean(x, axes=[1])` works at every opset.

    Python numbers, lists and arrays become constants of the type that the operator needs. Each
    result has its type and shape inferred. Nothing touches the graph until `replace`.
    """

    def __init__(self, model: ir.Model, node: ir.Node, opset: int | None = None) -> None:
        """`node` is being rewritten: new nodes take its name as a prefix, and its metadata."""
        self.model = model
        self.node = node
        self.opset = opset or opset_of(model)
        self._nodes: list[ir.Node] = []
        self._constants: list[ir.Value] = []
        self._names = names_of(model)

    def __getattr__(self, op_type: str) -> Callable[..., Expr]:
        if not op_type[0].isupper():
            raise AttributeError(op_type)
        return lambda *args, **keywords: self.call(op_type, *args, **keywords)[0]

    def __call__(self, value: ir.Value | None) -> Expr:
        """Wrap a value of the graph."""
        if value is None:
            raise Declined("a required input is missing")
        return Expr(self, value)

    def input(self, name: str | int) -> Expr:
        """An input of the node being rewritten, by the standard's name for it or by position."""
        return self(named_input(self.node, name))

    def optional_input(self, name: str | int) -> Expr | None:
        value = named_input(self.node, name)
        return None if value is None else self(value)

    def constant(self, data: Any, dtype: ir.DataType | None = None) -> Expr:
        """An explicit constant, for where no other operand gives it a type."""
        if not isinstance(data, ir.TensorProtocol):
            data = ir.Tensor(np.array(data)) if dtype is None else literal(data, dtype)
        if (unrounded := data.meta.get(UNROUNDED)) is not None:
            # TensorRT folds the Cast. With it, the rewrite stays exact when compared in FP32.
            return self.Cast(self.constant(unrounded), to=data.dtype)
        value = ir.Value(
            name=self._value_name("const"),
            type=ir.TensorType(data.dtype),
            shape=ir.Shape(data.shape.numpy()),
            const_value=data,
        )
        self._constants.append(value)
        return Expr(self, value)

    def vector(self, *items: int | Expr) -> Expr:
        """An int64 vector, such as a shape, from ints, scalars and other vectors."""
        if not any(isinstance(item, Expr) for item in items):
            return self.constant(items, ir.DataType.INT64)
        parts = [self._vector_part(item) for item in items]
        return parts[0] if len(parts) == 1 else self.Concat(*parts, axis=0)

    def call(self, op_type: str, *args: Any, outputs: int = 1, **keywords: Any) -> list[Expr]:
        """Make a standard operator's node and return all its outputs."""
        args = tuple(map(_unwrap, args))
        keywords = {name: _unwrap(value) for name, value in keywords.items()}
        if op_type == "Split" and self.opset >= 18 and args[1:] in ((), (None,)):
            keywords.setdefault("num_outputs", None if "split" in keywords else outputs)
        spelling = spell(op_type, self.opset, args, keywords)
        if spelling is None:
            for opset in range(self.opset + 1, onnx.defs.onnx_opset_version() + 1):
                if spell(op_type, opset, args, keywords) is not None:
                    raise NeedsOpset(opset, op_type)
            raise Declined(f"no opset has {op_type} for these types")
        inputs = [self._as_value(item) for item in spelling.inputs]
        return self._add(op_type, inputs, spelling.attributes, max(outputs, spelling.min_outputs))

    def again(self, *args: Any, node: ir.Node | None = None, **changes: Any) -> list[Expr]:
        """The node being rewritten (or `node`) once more, with its leading inputs replaced by
        `args` and its attributes by `changes`. An attribute set to None is dropped.

        What is not changed keeps the meaning that it has at the model's opset.
        """
        node = node or self.node
        inputs = [*map(_unwrap, args), *node.inputs[len(args) :]]
        changes = {name: _unwrap(value) for name, value in changes.items()}
        if changes or not all(item is None or isinstance(item, ir.Value) for item in inputs):
            settings = attributes(node) | changes
            spelling = spell(node.op_type, self.opset, inputs, settings, same_meaning=False)
            if spelling is None:
                return self.call(node.op_type, *inputs, outputs=len(node.outputs), **settings)
            inputs = [self._as_value(item) for item in spelling.inputs]
            return self._add(node.op_type, inputs, spelling.attributes, len(node.outputs))
        kept = list(node.attributes.values())
        return self._add(node.op_type, inputs, kept, len(node.outputs), node.domain)

    def subgraph(
        self, inputs: Sequence[ir.Value], body: Callable[..., Sequence[Expr]], name: str = "body"
    ) -> ir.Graph:
        """A graph for If, Loop or Scan. `body` gets an Expr for each of the typed `inputs`."""
        for value in inputs:
            value.name = self._value_name(value.name or "input")
        outer, self._nodes = self._nodes, []
        try:
            results = [self.Identity(result).value for result in body(*map(self, inputs))]
        finally:
            nodes, self._nodes = self._nodes, outer
            self._nodes.extend(nodes)  # so that `discard` finds them if `body` declines
        graph = ir.Graph(inputs, results, nodes=[node for node in nodes if node.graph is None])
        graph.name = self._names.nodes.fresh(f"{label(self.node)}/{name}")
        return graph

    def replace(self, replacements: Mapping[ir.Value, Expr]) -> None:
        """Put the new nodes into the graph, redirect each old value, and drop what then is dead.

        The new nodes go just before the producer of the first value in `replacements`.
        """
        pairs = [(old, new.value) for old, new in replacements.items() if new.value is not old]
        fresh = {value for node in self._nodes for value in node.outputs}
        heirs: dict[ir.Value, ir.Value] = {}
        for old, new in pairs:
            if new not in fresh and old.is_graph_output():
                fresh.add(new := self.Identity(new).value)
            if new in fresh:
                fresh.remove(new)
                heirs[old] = new
        anchor = (next(iter(replacements)).producer() if replacements else None) or self.node
        own_reads = [
            (n, i, v) for n in self._nodes for i, v in enumerate(n.inputs) if v is not None
        ]
        nodes = [node for node in self._nodes if node.graph is None]
        made = self.insert_before(anchor)
        forget(replacements)
        for old, new in pairs:
            if old in heirs:
                take_over(old, heirs[old])
            else:
                old.replace_all_uses_with(new)
        for node, position, value in own_reads:  # a replacement may be computed from the original
            node.replace_input_with(position, value)
        note_new_nodes(nodes)
        remove_if_dead([*made, *(old for old, _ in pairs)])
        self._inherit_node_names(heirs)

    def insert_before(self, anchor: ir.Node) -> list[ir.Value]:
        """Put the new nodes into the graph and change nothing else. Returns what was made."""
        graph = anchor.graph
        assert graph is not None
        graph.insert_before(anchor, [node for node in self._nodes if node.graph is None])
        for value in self._constants:
            graph.register_initializer(value)
        self.model.ir_version = max(self.model.ir_version, FIRST_IR_WITH_FREE_INITIALIZERS)
        made = [*self._constants, *(node.outputs[0] for node in self._nodes)]
        self._nodes, self._constants = [], []
        return made

    def discard(self) -> None:
        """Forget the new nodes, so that they no longer count as readers of the graph's values."""
        for node in self._nodes:
            for position in range(len(node.inputs)):
                node.replace_input_with(position, None)
        self._nodes, self._constants = [], []

    def _add(
        self,
        op_type: str,
        inputs: Sequence[ir.Value | None],
        attrs: Sequence[ir.Attr],
        count: int,
        domain: str = "",
    ) -> list[Expr]:
        node = ir.Node(
            domain,
            op_type,
            inputs,
            attrs,
            outputs=[ir.Value(name=self._value_name(op_type)) for _ in range(count)],
            version=self.model.opset_imports.get(domain) if domain else self.opset,
            name=self._names.nodes.fresh(f"{label(self.node)}/{op_type}"),
            doc_string=self.node.doc_string,
            metadata_props=dict(self.node.metadata_props),
        )
        node.meta[BUILT] = True
        self._nodes.append(node)
        infer_node(node)
        return [Expr(self, value) for value in node.outputs]

    def _inherit_node_names(self, heirs: Mapping[ir.Value, ir.Value]) -> None:
        """A node that was only adjusted keeps its name, which users' build scripts may hold."""
        for old, new in heirs.items():
            before, after = old.producer(), new.producer()
            if before is None or after is None or before.graph is not None:
                continue
            if before.name and before.op_type == after.op_type:
                after.name, before.name = before.name, None

    def _as_value(self, item: ir.Value | ir.TensorProtocol | None) -> ir.Value | None:
        return item if item is None or isinstance(item, ir.Value) else self.constant(item).value

    def _vector_part(self, item: int | Expr) -> Expr:
        if not isinstance(item, Expr):
            return self.constant([item], ir.DataType.INT64)
        return (item.unsqueeze(0) if dims(item.value) == () else item).cast(ir.DataType.INT64)

    def _value_name(self, stem: str) -> str:
        return self._names.values.fresh(f"{self.node.outputs[0].name}/{stem}")


def _unwrap(item: Any) -> Any:
    return item.value if isinstance(item, Expr) else item
