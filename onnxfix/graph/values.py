"""What a value's type, shape and neighbours say about it."""

import onnx_ir as ir

from onnxfix.graph.labels import operator
from onnxfix.graph.schemas import named_input

HALVES = (ir.DataType.FLOAT16, ir.DataType.BFLOAT16)


def rank_of(node: ir.Node) -> int:
    """The rank of the first input; 0 when it is unknown."""
    return len(dims(named_input(node, 0)) or ())


def producer(value: ir.Value | None, *operators: str) -> ir.Node | None:
    """The node that makes `value`, if it is one of `operators`."""
    node = value.producer() if value is not None else None
    return node if node is not None and operator(node) in operators else None


def is_main_graph(graph: ir.Graph) -> bool:
    """No subgraph imports opsets."""
    return bool(graph.opset_imports)


def is_model_input(value: ir.Value) -> bool:
    """The inputs of a subgraph are not."""
    return value.is_graph_input() and value.graph is not None and is_main_graph(value.graph)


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
