"""Makes more tensors visible, and cuts pieces out of a model."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence

import numpy as np
import onnx_ir as ir
from onnx_ir.passes.common import RemoveUnusedFunctionsPass

from onnxfix.graph import Array, is_constant, is_used, with_inner
from onnxfix.graph.editing.edit import detach, remove_if_dead, unused_values
from onnxfix.graph.io.load import external_files
from onnxfix.graph.walks import reach

# Longer integer vectors are data, not shapes, axes or pads.
_LONGEST_SHAPE = 16


def reads(node: ir.Node) -> list[ir.Value]:
    """A node's inputs, and what its subgraphs take from the graph around it."""
    _, *inner = with_inner(node)
    captured = (v for reader in inner for v in reader.inputs if v and v.graph is node.graph)
    return list(dict.fromkeys(v for v in (*node.inputs, *captured) if v is not None))


def computed(graph: ir.Graph) -> dict[str, ir.Value]:
    """The tensors that depend on the inputs, by name and in order."""
    return {
        value.name: value
        for node in graph
        for value in node.outputs
        if value.name
        and isinstance(value.type, ir.TensorType | None)
        and (value.is_graph_output() or (is_used(value) and not is_constant(value)))
    }


def upstream(
    values: Iterable[ir.Value], passes: Callable[[ir.Value], bool] = lambda value: True
) -> set[ir.Value]:
    """`values`, and all that they are computed from by way of values that `passes` accepts."""

    def sources(value: ir.Value) -> Iterable[ir.Value]:
        return filter(passes, reads(node)) if (node := value.producer()) else ()

    return set(reach(values, sources))


def neighbourhood(nodes: Iterable[ir.Node], radius: int) -> set[ir.Node]:
    found = set(nodes)
    graph = next(iter(found)).graph
    for _ in range(radius):
        before = {value.producer() for node in found for value in reads(node)}
        after = {reader for node in found for reader in node.successors()}
        found |= {node for node in before | after if node is not None and node.graph is graph}
    return found


def expose(model: ir.Model, names: Iterable[str], alone: bool = False) -> None:
    """Make tensors outputs. With `alone` they are the only ones, and the rest is dropped."""
    graph = model.graph
    values = {value.name: value for node in graph for value in node.outputs}
    wanted = [values[name] for name in dict.fromkeys(names) if name in values]
    if alone and wanted:
        graph.outputs.clear()
    graph.outputs.extend([value for value in wanted if not value.is_graph_output()])
    if alone:
        remove_if_dead(unused_values(graph))


def boundary(nodes: Collection[ir.Node]) -> list[ir.Value]:
    """What `nodes` read from the rest of the graph, apart from weights."""
    read = dict.fromkeys(value for node in nodes for value in reads(node))
    return [v for v in read if v.producer() not in nodes and v.const_value is None]


def cut(
    model: ir.Model, positions: Collection[int], samples: Sequence[Mapping[str, Array]]
) -> None:
    """Keep only the nodes at `positions`. `samples` hold the values on their `boundary`."""
    graph = model.graph
    kept = dict.fromkeys(node for position, node in enumerate(graph) if position in positions)
    read = {value for node in kept for value in reads(node)}
    results = [
        value
        for node in kept
        for value in node.outputs
        if value.is_graph_output() or (is_used(value) and value not in read)
    ] or [next(reversed(kept)).outputs[0]]
    made = {
        old: _stand_in(old, [sample[old.name or ""] for sample in samples])
        for old in boundary(kept)
        if not old.is_graph_input()
    }
    graph.outputs.clear()
    graph.outputs.extend(results)
    for node in [node for node in graph if node not in kept]:
        detach(node)
    for old, new in made.items():
        old.replace_all_uses_with(new)
        (graph.inputs.append if new.const_value is None else graph.register_initializer)(new)
    for value in [v for v in graph.inputs if not is_used(v) or v.const_value is not None]:
        graph.inputs.remove(value)
    remove_if_dead(unused_values(graph))
    RemoveUnusedFunctionsPass()(model)
    external_files(model).clear()  # a piece is one file
    model.ir_version = max(model.ir_version, 4)  # before that, weights had to be inputs


def _stand_in(value: ir.Value, arrays: list[Array]) -> ir.Value:
    first = arrays[0] if value.dtype is None else arrays[0].astype(value.dtype.numpy())
    tensor = ir.Tensor(first, name=value.name)
    is_shape = first.dtype.kind == "i" and first.ndim <= 1 and first.size <= _LONGEST_SHAPE
    fixed = is_constant(value) or (is_shape and all(np.array_equal(first, a) for a in arrays))
    sizes = zip(*(array.shape for array in arrays), strict=False)
    known = value.shape if value.shape is not None and len(value.shape) == first.ndim else None
    shape = [
        seen[0] if len(set(seen)) == 1 and (fixed or not known or known.is_static(axis)) else None
        for axis, seen in enumerate(sizes)
    ]
    return ir.Value(
        name=value.name,
        type=ir.TensorType(tensor.dtype),
        shape=ir.Shape(shape),
        const_value=tensor if fixed else None,
    )
