"""The branches of an If, and how their results compare."""

import onnx_ir as ir

from onnxfix.graph.analysis.constants import is_constant, parameter
from onnxfix.graph.analysis.contents import contents
from onnxfix.graph.declarations import dimension_name
from onnxfix.graph.dimensions import Dimension, Symbolic, is_at_least, sizes_of
from onnxfix.graph.schemas import attribute, named_input
from onnxfix.graph.values import dims, is_model_input, producer
from onnxfix.graph.walks import reach, sources_of


def branches(node: ir.Node) -> tuple[ir.Graph, ir.Graph]:
    return attribute(node, "then_branch"), attribute(node, "else_branch")


def result_pairs(node: ir.Node) -> list[tuple[ir.Value, ir.Value]]:
    """For each output, what the two branches give for it."""
    then_branch, else_branch = branches(node)
    return list(zip(then_branch.outputs, else_branch.outputs, strict=False))


def is_container(value: ir.Value) -> bool:
    """Whether a value is a sequence or an optional."""
    return value.type is not None and not isinstance(value.type, ir.TensorType)


def ranks_differ(first: ir.Value, second: ir.Value) -> bool:
    a, b = dims(first), dims(second)
    return a is not None and b is not None and len(a) != len(b) and not is_container(first)


def sizes_differ(first: ir.Value, second: ir.Value) -> bool:
    """Whether the ranks agree and a static dimension does not."""
    a, b = dims(first), dims(second)
    if a is None or b is None or len(a) != len(b) or is_container(first):
        return False
    return any(None not in pair and pair[0] != pair[1] for pair in zip(a, b, strict=True))


def partly_shared_axes(first: ir.Value, second: ir.Value) -> list[int]:
    """The axes on which both have one dynamic size, if they clearly differ on another.

    Axes of the model's inputs that are declared with one name count as one size here.
    """
    a, b = sizes_of(first), sizes_of(second)
    if a is None or b is None or len(a) != len(b) or is_container(first):
        return []
    if a == b or not any(isinstance(size, Symbolic) for size in a):
        return []
    names = _declared_names(first, second)
    shared, differs = [], False
    for axis, (x, y) in enumerate(zip(a, b, strict=True)):
        if x == y or (x in names and names[x] == names.get(y)):
            shared += [axis] if isinstance(x, Symbolic) else []
        else:
            differs |= is_at_least(x, y) or is_at_least(y, x) or (x in names and y in names)
    return shared if differs else []


def _declared_names(*values: ir.Value) -> dict[Dimension, str]:
    """For the sizes of the model's inputs that `values` are computed from."""
    inputs = filter(is_model_input, reach(values, sources_of))
    axes = (pair for v in inputs for pair in zip(sizes_of(v) or (), v.shape or (), strict=True))
    return {size: name for size, dim in axes if (name := dimension_name(dim))}


def unsafe_squeezes(node: ir.Node) -> list[ir.Node]:
    """The Squeeze nodes that are only valid because of the condition, as PyTorch's are."""
    test = producer(node.inputs[0], "Equal")
    compared = (contents(value) for value in (test.inputs if test else ()))
    tested = {item for array in compared if array is not None for item in array.flat} - {1, None}
    return [
        inner
        for branch in branches(node)
        for inner in branch
        if inner.op_type == "Squeeze"
        and any(s in tested or (isinstance(s, int) and s != 1) for s in _squeezed(inner))
    ]


def _squeezed(node: ir.Node) -> list[Dimension]:
    sizes, axes = sizes_of(node.inputs[0]), named_input(node, "axes")
    if sizes is None or (axes is not None and not is_constant(axes)):
        return []
    return [sizes[axis] for axis in parameter(node, "axes", []) if -len(sizes) <= axis < len(sizes)]
