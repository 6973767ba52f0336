"""Which inputs TensorRT reads as sizes, for when there is no parser to ask."""

import onnx_ir as ir

from onnxfix.graph import dims, walk
from onnxfix.graph.nodes import operator, operator_set, runtime_inputs
from onnxfix.targets.limits.selection import ANY_SIZE_INPUTS

# The positions of the operands that set the size of the result.
_SIZE_OPERANDS = ANY_SIZE_INPUTS | {"OneHot": (1,), "Split": (1,)}
# When the result of one of these is a size, so are its operands.
_ARITHMETIC = operator_set("""
    Abs Add And Cast Ceil Clip Concat Div Equal Expand Flatten Floor Gather Greater GreaterOrEqual
    Identity Less LessOrEqual Max Min Mod Mul Neg Not Or Pow ReduceMax ReduceMin ReduceProd
    ReduceSum Reshape Round Slice Split Sqrt Squeeze Sub Sum Tile Transpose Unsqueeze Where Xor
""")


def shape_inputs(model: ir.Model) -> tuple[str, ...]:
    candidates = [value for value in runtime_inputs(model) if _could_be_sizes(value)]
    sizes = size_sources(model) if candidates else set()
    return tuple(value.name or "" for value in candidates if value in sizes)


def size_sources(model: ir.Model) -> set[ir.Value]:
    """The values that set the size of some result, and what they are computed from."""
    pending = [
        value
        for node in walk(model.graph)
        for position, value in enumerate(node.inputs)
        if position in _size_operands(node)
    ]
    sizes = set()
    while pending:
        if (value := pending.pop()) is not None and value not in sizes:
            sizes.add(value)
            if (node := value.producer()) is not None and operator(node) in _ARITHMETIC:
                pending += node.inputs
    return sizes


def _size_operands(node: ir.Node) -> tuple[int, ...]:
    if operator(node) == "Loop":  # the trip count is the length of whatever it stacks
        return (0,) if len(node.outputs) > len(node.inputs) - 2 else ()
    return _SIZE_OPERANDS.get(operator(node), ())


def _could_be_sizes(value: ir.Value) -> bool:
    shape = dims(value)
    is_vector = shape is not None and len(shape) <= 1 and None not in shape
    return is_vector and value.dtype in (ir.DataType.INT32, ir.DataType.INT64)
