"""Which inputs TensorRT reads as sizes, for when there is no parser to ask."""

import onnx_ir as ir

from onnxfix.graph import dims, operator, runtime_inputs, walk
from onnxfix.graph.traits import (
    ARITHMETIC,
    COMPARISONS,
    FOLDS,
    GATHERS,
    LOGIC,
    ROUNDINGS,
    SELECTIONS,
    SIZE_INPUTS,
    operator_set,
)

# What shapes are computed with. When the result of one of these is a size, so are its operands.
_ARITHMETIC = SELECTIONS - GATHERS | ARITHMETIC | COMPARISONS | LOGIC | ROUNDINGS | FOLDS
_ARITHMETIC |= operator_set("Abs Cast Clip Concat Gather Neg Sqrt Where")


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
    return SIZE_INPUTS.get(operator(node), ())


def _could_be_sizes(value: ir.Value) -> bool:
    shape = dims(value)
    is_vector = shape is not None and len(shape) <= 1 and None not in shape
    return is_vector and value.dtype in (ir.DataType.INT32, ir.DataType.INT64)
