"""Reading nodes and values, whatever the opset's spelling."""

import ast
import functools
import re
from collections.abc import Iterator
from typing import Any

import onnx
import onnx_ir as ir

HALVES = (ir.DataType.FLOAT16, ir.DataType.BFLOAT16)
RANDOM_OPERATORS = frozenset(
    {
        "Bernoulli",
        "Multinomial",
        "RandomNormal",
        "RandomNormalLike",
        "RandomUniform",
        "RandomUniformLike",
    }
)
_CONTROL_FLOW = frozenset({"If", "Loop", "Scan", "SequenceMap"})
_GRAPH_ATTRIBUTES = (ir.AttributeType.GRAPH, ir.AttributeType.GRAPHS)


def subgraphs(node: ir.Node) -> list[ir.Graph]:
    """The bodies and branches that a node holds directly."""
    found: list[ir.Graph] = []
    if node.op_type not in _CONTROL_FLOW and not node.domain:
        return found
    for attr in node.attributes.values():
        if attr.type in _GRAPH_ATTRIBUTES and not attr.is_ref():
            found.extend([attr.value] if attr.type == ir.AttributeType.GRAPH else attr.value)
    return found


def walk(graph: ir.Graph) -> Iterator[ir.Node]:
    """Every node in order, each followed by the nodes of its subgraphs."""
    for node in graph:
        yield node
        for subgraph in subgraphs(node):
            yield from walk(subgraph)


def all_graphs(graph: ir.Graph) -> list[ir.Graph]:
    return [graph, *(subgraph for node in walk(graph) for subgraph in subgraphs(node))]


def all_values(graph: ir.Graph) -> Iterator[ir.Value]:
    for scope in all_graphs(graph):
        yield from scope.inputs
        yield from (value for value in scope.initializers.values() if not value.is_graph_input())
        for node in scope:
            yield from node.outputs


def operator(node: ir.Node) -> str:
    """`Relu` for a standard operator, `com.microsoft.Gelu` for any other domain."""
    return f"{node.domain}.{node.op_type}" if node.domain else node.op_type


def label(node: ir.Node) -> str:
    """What to call a node in a message: its name, or failing that its first output's."""
    return node.name or next((value.name for value in node.outputs if value.name), node.op_type)


def origin(node: ir.Node) -> str | None:
    """The source line and module path that the exporter recorded for a node."""
    frames = re.findall(
        r'File "([^"]+)", line (\d+)|^(\S+\.py)\((\d+)\)',
        node.metadata_props.get("pkg.torch.onnx.stack_trace", node.doc_string or ""),
        re.MULTILINE,
    )
    # The dynamo exporter lists the innermost frame last, and TorchScript lists it first.
    lines = [f"{a}:{b}" for a, b, _, _ in reversed(frames) if a]
    lines += [f"{c}:{d}" for _, _, c, d in frames if c]
    line = next((line for line in lines if "/torch/" not in line.replace("\\", "/")), None)
    return ", ".join(filter(None, (_module_path(node), line))) or None


def _module_path(node: ir.Node) -> str | None:
    try:
        return str(ast.literal_eval(node.metadata_props["pkg.torch.onnx.name_scopes"])[-2])
    except (KeyError, IndexError, TypeError, ValueError, SyntaxError):
        name = node.name or ""
        return ".".join(name.split("/")[1:-1]) if name.startswith("/") else None


@functools.cache
def find_schema(op_type: str, opset: int | None, domain: str = "") -> onnx.defs.OpSchema | None:
    """The standard's definition of an operator at an opset; the newest for None."""
    try:
        return onnx.defs.get_schema(op_type, opset or onnx.defs.onnx_opset_version(), domain)
    except (onnx.defs.SchemaError, TypeError):
        return None


def operator_set(text: str) -> frozenset[str]:
    """A set of operators, written compactly."""
    return frozenset(text.split())


def rank_of(node: ir.Node) -> int:
    """That of the first input; 0 when it is unknown."""
    return len(dims(named_input(node, 0)) or ())


def schema(node: ir.Node) -> onnx.defs.OpSchema | None:
    return find_schema(node.op_type, node.version, node.domain)


def attribute(node: ir.Node, name: str, default: Any = None) -> Any:
    """An attribute's value, else the standard's default for it, else `default`.

    Lists come back as lists and text as str.
    """
    if (attr := node.attributes.get(name)) is not None:
        return list(attr.value) if isinstance(attr.value, tuple) else attr.value
    standard = standard_default(node.op_type, node.version, node.domain, name)
    return default if standard is None else standard


def attributes(node: ir.Node) -> dict[str, Any]:
    """The attributes that are written on a node."""
    return {name: attribute(node, name) for name in node.attributes}


@functools.cache
def standard_default(op_type: str, opset: int | None, domain: str, name: str) -> Any:
    definition = find_schema(op_type, opset, domain)
    if definition is None or name not in definition.attributes:
        return None
    default = definition.attributes[name].default_value
    value = ir.serde.deserialize_attribute(default).value if default.name else None
    return list(value) if isinstance(value, tuple) else value


def named_input(node: ir.Node, name: str | int) -> ir.Value | None:
    """An input by the standard's name for it, or by position. None when it is omitted."""
    if isinstance(name, str):
        definition = schema(node)
        names = [formal.name for formal in definition.inputs] if definition else []
        if name not in names:
            return None
        name = names.index(name)
    return node.inputs[name] if name < len(node.inputs) else None


def producer(value: ir.Value | None, *operators: str) -> ir.Node | None:
    """The node that makes `value`, if it is one of `operators`."""
    node = value.producer() if value is not None else None
    return node if node is not None and operator(node) in operators else None


def is_model_input(value: ir.Value) -> bool:
    """The inputs of a subgraph are not. Only the main graph imports opsets."""
    return value.is_graph_input() and value.graph is not None and bool(value.graph.opset_imports)


def is_used(value: ir.Value) -> bool:
    return bool(value.uses()) or value.is_graph_output()


def dims(value: ir.Value | None) -> tuple[int | None, ...] | None:
    """A shape with None for each dynamic dimension; None when even the rank is unknown."""
    if value is None or value.shape is None:
        return None
    return tuple(dim if isinstance(dim, int) and dim >= 0 else None for dim in value.shape)


def runtime_inputs(model: ir.Model) -> list[ir.Value]:
    """The inputs that a caller must feed."""
    return [value for value in model.graph.inputs if value.const_value is None]


def opset_of(model: ir.Model) -> int:
    return model.opset_imports[""]
