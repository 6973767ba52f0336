"""Nodes that TensorRT accepts one by one, and then fails to fuse or fuses wrongly."""

from collections.abc import Iterable

import onnx_ir as ir

from onnxfix.graph import HALVES, attribute, dims, is_constant, producer, scalar
from onnxfix.graph.analysis.quantized import dequantizer
from onnxfix.graph.traits import BASIC_ARITHMETIC, ELEMENTWISE
from onnxfix.graph.walks import behind, reach, search_back, sources_of
from onnxfix.targets.limit import BUILDS, Limit
from onnxfix.targets.limits.shortcuts import RACING_SHORTCUT, is_pointwise, racing_shortcut
from onnxfix.targets.releases import OLD_RTX

_SMALLEST_FUSED_HEAD = 9
_FEWEST_MERGED_CHANNELS = 256


def conv_and_offset(node: ir.Node) -> tuple[ir.Value, ir.Value] | None:
    """The operands of an Add or Sub that shifts a whole 1-D convolution by one constant."""
    first, second = node.inputs
    orders = [(first, second), (second, first)] if node.op_type == "Add" else [(first, second)]
    for conv, offset in orders:
        if not (conv and offset and producer(conv, "Conv") and len(dims(conv) or ()) == 3):
            continue
        if _has_one_reader(conv) and _is_uniform(offset):
            return conv, offset
    return None


def _has_one_reader(value: ir.Value) -> bool:
    readers = [node for node in value.consumers() if node.op_type != "Shape"]
    return len(readers) == 1 and not value.is_graph_output()


def _is_uniform(value: ir.Value) -> bool:
    if is_constant(value):
        return scalar(value) is not None
    if expand := producer(value, "Expand"):
        return scalar(expand.inputs[0]) is not None
    return producer(value, "ConstantOfShape") is not None


def _twin_projection(node: ir.Node) -> ir.Value | None:
    """An operand, where both are reshaped results of linear layers of one size."""
    reshapes = [producer(value, "Reshape") for value in node.inputs]
    weights = [_weight_of_biased_product(reshape.inputs[0]) for reshape in reshapes if reshape]
    if len(weights) != 2 or None in weights or reshapes[0] is reshapes[1]:
        return None
    return node.inputs[0] if dims(weights[0]) == dims(weights[1]) else None


def _weight_of_biased_product(value: ir.Value | None) -> ir.Value | None:
    product = producer(value, "Gemm")
    if addition := producer(value, "Add"):
        products = (producer(operand, "Gemm", "MatMul") for operand in addition.inputs)
        product = next(filter(None, products), None)
    elif product is not None and len(product.inputs) < 3:
        return None
    return product.inputs[1] if product and is_constant(product.inputs[1]) else None


def _transposed_input_of_attention(node: ir.Node) -> ir.Value | None:
    """The first operand of the two products that is a model's input with its heads moved."""
    first = _upstream_product(softmax) if (softmax := _softmax_before(node)) else None
    if first is None or node.outputs[0].dtype not in HALVES:
        return None
    if ((dims(node.outputs[0]) or (None,))[-1] or _SMALLEST_FUSED_HEAD) < _SMALLEST_FUSED_HEAD:
        return None
    operands = (*(_unscaled(value) for value in first.inputs), node.inputs[1])
    return next((value for value in operands if _moves_heads_of_input(value)), None)


def _softmax_before(product: ir.Node) -> ir.Node | None:
    return producer(behind(product.inputs[0], "Cast"), "Softmax")


def _upstream_product(softmax: ir.Node) -> ir.Node | None:
    """The product of queries and keys, found by looking back past the scale and the mask."""
    values = softmax.inputs
    for _ in range(4):
        steps = [
            step for v in values if (step := producer(v, "Add", "Cast", "Div", "Mul", "Where"))
        ]
        if product := next(filter(None, (producer(value, "MatMul") for value in values)), None):
            return product
        values = [value for step in steps for value in step.inputs]
    return None


def _unscaled(value: ir.Value | None) -> ir.Value | None:
    scaling = producer(value, "Mul", "Div")
    return scaling.inputs[0] if scaling and scalar(scaling.inputs[1]) is not None else value


def _moves_heads_of_input(value: ir.Value | None) -> bool:
    source = behind(value, "Transpose")
    if source is None or not source.is_graph_input() or is_constant(source):
        return False
    return search_back(value, _transposed_from, _has_moved_heads) is not None


def _transposed_from(value: ir.Value) -> Iterable[ir.Value | None]:
    return sources_of(value) if producer(value, "Transpose") else ()


def _has_moved_heads(value: ir.Value) -> bool:
    transpose = producer(value, "Transpose")
    outer = attribute(transpose, "perm", [1, 0, 2])[:-2] if transpose else []
    return outer != list(range(len(outer)))


def _residual_of_single_head(node: ir.Node) -> ir.Value | None:
    """The output of a one-head attention that goes straight into two residual sums."""
    if not any(producer(value, "MatMul") for value in node.inputs):
        return None
    sums = filter(None, (producer(value, "Add") for value in node.inputs))
    for merged in (value for residual in sums for value in residual.inputs):
        reshape = producer(merged, "Reshape")
        transpose = producer(reshape.inputs[0], "Transpose") if reshape else None
        heads = transpose.inputs[0] if transpose else None
        shape = dims(heads) or ()
        if producer(heads, "MatMul") and len(shape) == 4 and shape[0] != 1 and shape[1] == 1:
            return merged
    return None


def between_pointwise_convolutions(node: ir.Node) -> ir.Value | None:
    """The tensor that one wide 1 x 1 convolution hands straight to another."""
    between = behind(node.inputs[0], "Identity")
    earlier = producer(between, "Conv")
    if between is None or earlier is None or not _has_one_reader(between):
        return None
    return between if _is_wide_and_pointwise(earlier) and _is_wide_and_pointwise(node) else None


def _is_wide_and_pointwise(node: ir.Node) -> bool:
    shape = [size or 0 for size in dims(node.inputs[1]) or ()]
    is_wide = min(shape[:2], default=0) >= _FEWEST_MERGED_CHANNELS
    return is_wide and is_pointwise(node) and is_constant(node.inputs[1])


def _between_half_convolutions(node: ir.Node) -> ir.Value | None:
    is_half = node.outputs[0].dtype == ir.DataType.FLOAT16
    return between_pointwise_convolutions(node) if is_half else None


def is_pooled_head(conv: ir.Node) -> bool:
    """A wide 1 x 1 convolution of one position, before an added scalar or another such layer.

    The engine that was wrong had both. With neither, every activation that was tried is right.
    """
    if not _is_wide_on_one_position(conv):
        return False
    activation = list(reach([conv], lambda n: (s for s in n.successors() if _is_activation(s))))
    adds_scalar = any(n.op_type == "Add" and any(map(scalar, n.inputs)) for n in activation)
    readers = (reader for node in activation[1:] for reader in node.successors())
    return adds_scalar or any(map(_is_wide_on_one_position, readers))


def _is_activation(node: ir.Node) -> bool:
    return node.op_type in ELEMENTWISE | {"Clip"} and _has_one_position(node.outputs[0])


def _has_one_position(value: ir.Value | None) -> bool:
    return set((dims(value) or ())[2:]) == {1}


def _is_wide_on_one_position(node: ir.Node) -> bool:
    if node.op_type != "Conv" or dequantizer(node.inputs[1]):
        return False
    ends = node.inputs[0], node.outputs[0]
    return all(map(_has_one_position, ends)) and _is_wide_and_pointwise(node)


def _is_half_pooled_head(conv: ir.Node) -> bool:
    return conv.outputs[0].dtype == ir.DataType.FLOAT16 and is_pooled_head(conv)


MISFUSED = {
    "twin-projections": _twin_projection,
    "attention-of-transposed-input": _transposed_input_of_attention,
    "single-head-residual": _residual_of_single_head,
    "pointwise-convolution-pair": _between_half_convolutions,
    RACING_SHORTCUT.name: racing_shortcut,
}
"""For each limit on a fusion, the tensor at which a barrier cures it."""

POINTWISE_PAIR = Limit(
    name="pointwise-convolution-pair",
    operators=("Conv",),
    releases=OLD_RTX,
    reason="merges two wide 1 x 1 convolutions in FP16, and gets their weights 5% wrong or more",
    source=BUILDS,
    run_on="rtx-1.4",
    applies=_between_half_convolutions,
    silent=True,
)

POOLED_CONVOLUTION = Limit(
    name="pooled-convolution",
    operators=("Conv",),
    releases="rtx",
    reason="gets an FP16 head of 1 x 1 convolutions wrong, for a fixed batch of more than one",
    source=BUILDS,
    run_on="rtx-1.4",
    applies=_is_half_pooled_head,
    silent=True,
)

LIMITS = (
    POINTWISE_PAIR,
    POOLED_CONVOLUTION,
    Limit(
        name="conv1d-scalar-offset",
        operators=("Add", "Sub"),
        releases="rtx",
        reason="fails to build a 1-D Conv that is followed by adding a scalar",
        source=BUILDS,
        run_on="rtx-1.4, rtx-1.7",
        applies=conv_and_offset,
    ),
    Limit(
        name="twin-projections",
        operators=BASIC_ARITHMETIC,
        releases="8.5-8.6",
        reason="merges two linear layers whose reshaped results meet, and mixes up their heads",
        source="https://github.com/NVIDIA/TensorRT/issues/3645, for 8.6",
        run_on="8.5",
        applies=_twin_projection,
        silent=True,
    ),
    Limit(
        name="attention-of-transposed-input",
        operators=("MatMul",),
        releases="11+, rtx",
        reason="fuses 16-bit attention on a transposed input, and reads it as if it were not",
        source="https://github.com/NVIDIA/TensorRT/issues/4826, for 11.2",
        run_on="rtx-1.4",
        applies=_transposed_input_of_attention,
        silent=True,
    ),
    Limit(
        name="single-head-residual",
        operators=("Add",),
        releases=OLD_RTX,
        reason="crashes on a batch of one-head attention that is added straight to a residual",
        source="builds with TensorRT-RTX 1.4; https://github.com/NVIDIA/TensorRT/issues/4853",
        run_on="rtx-1.4",
        applies=_residual_of_single_head,
    ),
)
