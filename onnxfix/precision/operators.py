"""What kind of arithmetic each operator does, and which of them have a 16-bit form."""

from collections import defaultdict
from collections.abc import Iterable

import numpy as np
import onnx_ir as ir

from onnxfix.graph import (
    attribute,
    constant,
    dims,
    is_used,
    named_input,
    parameter,
    walk,
)
from onnxfix.graph.nodes import operator, operator_set, schema, subgraphs
from onnxfix.graph.walks import reach, results_of
from onnxfix.targets import Target, violations

FLOAT = ir.DataType.FLOAT


RESHAPES = operator_set("Cast Dropout Flatten Identity Reshape Squeeze Unsqueeze")
MOVES = RESHAPES | operator_set("""
    Concat DepthToSpace Expand Gather GatherElements GatherND Pad ReverseSequence ScatterElements
    ScatterND Slice SpaceToDepth Split Tile Transpose Trilu Where
""")
"""Each element of the result is an element of an input, or zero."""
POOLS = operator_set("""
    AveragePool GlobalAveragePool GlobalMaxPool MaxPool ReduceMax ReduceMean ReduceMin Resize
    Upsample
""")
PRODUCTS = operator_set("Conv ConvTranspose Einsum Gemm MatMul")
RECURRENCES = operator_set("GRU LSTM RNN")
HEAVY = PRODUCTS | RECURRENCES | {"Attention"}
NORMS = operator_set("GroupNormalization InstanceNormalization LayerNormalization RMSNormalization")
HOMOGENEOUS = MOVES | POOLS | operator_set("Abs Add LeakyRelu Max Mean Min Neg Relu Sub Sum")
"""Scaling every float input by a positive factor scales the result by the same."""
COMPARISONS = operator_set("Equal Greater GreaterOrEqual IsInf IsNaN Less LessOrEqual")
SIZE_READERS = operator_set("Shape Size")
_OTHER_ARITHMETIC = operator_set("""
    Atan BatchNormalization Celu Clip Div Elu Erf Exp Gelu HardSigmoid HardSwish Log LogSoftmax
    LRN Mish Mul Pow PRelu ReduceSum RotaryEmbedding Selu Sigmoid Softmax Softplus Softsign Sqrt
    Swish Tanh ThresholdedRelu
""")
_NARROWABLE = HOMOGENEOUS | HEAVY | NORMS | COMPARISONS | _OTHER_ARITHMETIC


def is_float(value: ir.Value | None) -> bool:
    return value is not None and isinstance(value.type, ir.TensorType) and value.dtype == FLOAT


def data_inputs(node: ir.Node) -> dict[int, ir.Value]:
    """The float inputs whose type follows the node's precision, by position."""
    inputs = node.inputs[:1] if node.op_type in ("Resize", "Upsample", "Dropout") else node.inputs
    return {i: value for i, value in enumerate(inputs) if value is not None and is_float(value)}


def float_outputs(node: ir.Node) -> list[ir.Value]:
    outputs = node.outputs[:1] if node.op_type in NORMS else node.outputs
    return [value for value in outputs if is_float(value)]


def computed_from(nodes: Iterable[ir.Node], model: ir.Model) -> set[ir.Value]:
    """The outputs of `nodes` and all that follows from them, into subgraphs and out of them."""
    if not (starts := [value for node in nodes for value in node.outputs]):
        return set()
    crossings: dict[ir.Value | None, list[ir.Value]] = defaultdict(list)
    for node in walk(model.graph):
        for body in subgraphs(node):
            for value in body.outputs:
                crossings[value] += (*node.outputs, *body.inputs)
            for operand in node.inputs:
                crossings[operand] += body.inputs
    return set(reach(starts, lambda value: (*results_of(value), *crossings[value])))


def reduced_sizes(node: ir.Node) -> dict[int, int | None] | None:
    """The axes that a reduction removes, with their static sizes. None if they are not known."""
    shape, given = dims(node.inputs[0]), named_input(node, "axes")
    if shape is None or (given is not None and constant(given) is None):
        return None
    if node.op_type.startswith("Global"):
        return dict(list(enumerate(shape))[2:])
    axes = np.ravel(parameter(node, "axes", [])).tolist()
    if not axes and not attribute(node, "noop_with_empty_axes"):
        axes = list(range(len(shape)))
    return {axis: size for axis, size in enumerate(shape) if {axis, axis - len(shape)} & {*axes}}


def has_narrow_form(node: ir.Node, dtype: ir.DataType, target: Target) -> bool:
    """Whether ONNX, at the model's opset, and the target both take the node in `dtype`."""
    if operator(node) not in _NARROWABLE or attribute(node, "reduction", "none") != "none":
        return False
    if node.op_type == "Cast" and not float_outputs(node):
        return False
    if node.op_type in (*NORMS, "BatchNormalization") and any(map(is_used, node.outputs[1:])):
        return False
    present = [value for value in (*node.inputs, *node.outputs) if value is not None and value.name]
    if not all(isinstance(value.type, ir.TensorType) for value in present):
        return False
    return _onnx_allows(node, dtype) and _target_allows(node, dtype, target)


def _onnx_allows(node: ir.Node, dtype: ir.DataType) -> bool:
    definition = schema(node)
    if definition is None:
        return False
    formals = [definition.inputs[min(i, len(definition.inputs) - 1)] for i in data_inputs(node)]
    formals += definition.outputs[:1] if float_outputs(node) else []
    return all(f"tensor({dtype.name.lower()})" in formal.types for formal in formals)


def _target_allows(node: ir.Node, dtype: ir.DataType, target: Target) -> bool:
    before = violations(node, target)
    types = {value: value.type for value in (*data_inputs(node).values(), *float_outputs(node))}
    try:
        for value in types:
            value.type = ir.TensorType(dtype)
        return all(limit in before for limit in violations(node, target))
    finally:
        for value, original in types.items():
            value.type = original
