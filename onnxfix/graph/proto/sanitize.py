"""Repairs that must precede onnx-ir, which would drop, reject or disconnect these constructs."""

from collections import ChainMap
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np
import onnx
from onnx import numpy_helper

from onnxfix.errors import InputError
from onnxfix.graph.names import Namer

MAX_NESTING = 24
MAX_CALL_DEPTH = 64
MAX_NODES = 1_000_000
MAX_DENSE_ELEMENTS = 1 << 29


@dataclass
class Repairs:
    """What loading had to repair, for the rules that report it."""

    sparse: list[str] = field(default_factory=list)
    reassigned: list[str] = field(default_factory=list)
    """Names that two tensors in one scope shared."""
    reused: list[str] = field(default_factory=list)
    """Names that separate subgraphs shared, which ONNX allows."""
    unnamed_outputs: list[str] = field(default_factory=list)
    """The placeholders given to graph outputs that had an empty name."""
    unsorted: bool = False
    mistyped_casts: list[str] = field(default_factory=list)
    mistyped_integers: list[str] = field(default_factory=list)
    channel_slopes: list[str] = field(default_factory=list)
    stale: list[str] = field(default_factory=list)
    """Tensors whose declared type or shape contradicts the graph."""

    def include(self, earlier: "Repairs") -> None:
        for name, found in vars(earlier).items():
            own = getattr(self, name)
            setattr(self, name, own or found if isinstance(found, bool) else found + own)


def sanitize(model: onnx.ModelProto) -> Repairs:
    """Make every tensor dense and every name unique across the model, or name what is broken."""
    _check_size(model)
    sanitizer = _Sanitizer(model.graph)
    for opset in model.opset_import:
        opset.domain = "" if opset.domain == "ai.onnx" else opset.domain
    sanitizer.name_empty_outputs(model.graph)
    sanitizer.visit(model.graph, ChainMap())
    return sanitizer.repairs


def subgraph_protos(node: onnx.NodeProto) -> Iterator[onnx.GraphProto]:
    for attr in node.attribute:
        if attr.HasField("g"):
            yield attr.g
        yield from attr.graphs


class _Sanitizer:
    def __init__(self, graph: onnx.GraphProto) -> None:
        self.repairs = Repairs()
        self.namer = Namer(_all_names(graph))
        self.defined: set[str] = set()

    def name_empty_outputs(self, graph: onnx.GraphProto) -> None:
        unnamed = [output for output in graph.output if not output.name]
        if not unnamed:
            return
        sources = [node for node in graph.node if node.output and not any(node.output)]
        if len(sources) != len(unnamed):
            raise InputError(
                f"{len(unnamed)} graph output(s) have no name, and it is unclear which nodes "
                "produce them; export again with output names"
            )
        for output, node in zip(unnamed, sources, strict=True):
            output.name = node.output[0] = self.namer.fresh("unnamed_output")
            self.repairs.unnamed_outputs.append(output.name)

    def visit(self, graph: onnx.GraphProto, outer: ChainMap[str, str]) -> None:
        self._densify(graph)
        scope = outer.new_child()
        declared = (value.name for value in (*graph.input, *graph.initializer))
        for name in dict.fromkeys(declared):
            self._define(name, scope)
        for value in (*graph.input, *graph.initializer):
            value.name = scope[value.name]
        # Nodes may be out of order, so a name's first producer is known before any is read.
        first: dict[str, tuple[int, int]] = {}
        for index, node in enumerate(graph.node):
            for position, name in enumerate(node.output):
                if name and name not in scope.maps[0]:
                    first[name] = (index, position)
                    self._define(name, scope)
        for index, node in enumerate(graph.node):
            node.domain = "" if node.domain == "ai.onnx" else node.domain
            self._rename_inputs(node, scope)
            for subgraph in subgraph_protos(node):
                self.visit(subgraph, scope)
            for position, name in enumerate(node.output):
                if name and first.get(name) != (index, position):
                    self._define(name, scope)
                if name and scope[name] != name:
                    node.output[position] = scope[name]
        self._rename_outputs(graph, scope)

    def _define(self, name: str, scope: ChainMap[str, str]) -> None:
        if name in self.defined:
            (self.repairs.reassigned if name in scope else self.repairs.reused).append(name)
            scope[name] = self.namer.fresh(name)
        else:
            self.defined.add(name)
            scope[name] = name

    def _rename_inputs(self, node: onnx.NodeProto, scope: ChainMap[str, str]) -> None:
        for position, name in enumerate(node.input):
            if not name:
                continue
            if (current := scope.get(name)) is None:
                raise InputError(
                    f"node {node.name or node.op_type!r} reads {name!r}, which nothing produces"
                )
            if current != name:
                node.input[position] = current

    def _rename_outputs(self, graph: onnx.GraphProto, scope: ChainMap[str, str]) -> None:
        is_main = len(scope.maps) == 2
        for output in graph.output:
            if output.name not in scope:
                raise InputError(f"nothing produces the graph output {output.name!r}")
            if output.name not in scope.maps[0]:
                # onnx-ir disconnects a branch output that is a tensor of the outer graph.
                local = self.namer.fresh(output.name)
                graph.node.add(op_type="Identity", input=[scope[output.name]], output=[local])
                output.name = local
            elif is_main and scope[output.name] != output.name:
                raise InputError(f"two nodes produce the graph output {output.name!r}")
            else:
                output.name = scope[output.name]
        for info in graph.value_info:
            info.name = scope.get(info.name, info.name)

    def _densify(self, graph: onnx.GraphProto) -> None:
        for sparse in graph.sparse_initializer:
            graph.initializer.append(_dense(sparse))
            self.repairs.sparse.append(sparse.values.name)
        graph.ClearField("sparse_initializer")
        for node in graph.node:
            if node.op_type == "Constant" and [a.name for a in node.attribute] == ["sparse_value"]:
                dense = _dense(node.attribute.pop().sparse_tensor)
                node.attribute.append(onnx.helper.make_attribute("value", dense))
                self.repairs.sparse.extend(node.output)


def _all_names(graph: onnx.GraphProto) -> Iterator[str]:
    yield from (value.name for value in (*graph.input, *graph.initializer))
    for node in graph.node:
        yield from node.output
        for subgraph in subgraph_protos(node):
            yield from _all_names(subgraph)


def _check_size(model: onnx.ModelProto) -> None:
    """Calls count as the nodes that they stand for, since shape inference expands them."""
    functions = {(f.domain, f.name, f.overload): f for f in model.functions}
    sizes: dict[tuple[str, str, str], int] = {}

    def size(nodes: Sequence[onnx.NodeProto], depth: int, calls: int) -> int:
        if depth > MAX_NESTING:
            raise InputError(f"its subgraphs nest more than {MAX_NESTING} deep, which is the limit")
        if calls > MAX_CALL_DEPTH:
            raise InputError(f"its functions recurse, or nest more than {MAX_CALL_DEPTH} deep")
        total = len(nodes)
        for node in nodes if total <= MAX_NODES else ():
            total += sum(size(graph.node, depth + 1, calls) for graph in subgraph_protos(node))
            if functions and (key := (node.domain, node.op_type, node.overload)) in functions:
                if key not in sizes:
                    sizes[key] = size(functions[key].node, depth, calls + 1)
                total += sizes[key]
        return total

    if size(model.graph.node, 0, 0) > MAX_NODES:
        raise InputError(f"it has more than {MAX_NODES:,} nodes, which is the limit")


def _dense(sparse: onnx.SparseTensorProto) -> onnx.TensorProto:
    name = sparse.values.name
    if np.prod(sparse.dims, dtype=float) > MAX_DENSE_ELEMENTS:
        raise InputError(f"sparse weight {name!r} is over {MAX_DENSE_ELEMENTS:,} elements dense")
    values, indices = numpy_helper.to_array(sparse.values), numpy_helper.to_array(sparse.indices)
    dense = np.zeros(tuple(sparse.dims), values.dtype)
    if indices.ndim == 1:
        dense.flat[indices] = values
    else:
        dense[tuple(indices.T)] = values
    return numpy_helper.from_array(dense, name)
