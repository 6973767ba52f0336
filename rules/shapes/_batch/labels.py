"""Follows the batch through operators that Einsum's labels can describe."""

from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from onnxfix.errors import Declined
from onnxfix.graph import attribute, is_used, named_input, operator, parameter, subgraphs
from onnxfix.graph.operators.einsum import parse_equation
from onnxfix.graph.operators.microsoft import LIKE_INPUT
from onnxfix.graph.traits import (
    BLOCK_MOVES,
    ELEMENTWISE,
    POOLS,
    RECURRENT,
    REDUCTIONS,
    operator_set,
)
from onnxfix.rewrite.rule import DeclinedAt

from .tracker import Place, Tracker, works_along_batch

Labels = Sequence[Hashable]
"""One for each axis. None marks an axis that the operator works along."""

_BROADCASTING = ELEMENTWISE | operator_set("""
    BitShift BitwiseAnd BitwiseNot BitwiseOr BitwiseXor CastLike Clip Dropout Erfc Identity PRelu
    RandomNormalLike RandomUniformLike Shrink Swish
""")
_BATCH_FIRST = (
    POOLS
    | BLOCK_MOVES
    | operator_set("""
    BatchNormalization Col2Im Conv ConvInteger ConvTranspose GlobalAveragePool GlobalLpPool
    GlobalMaxPool GroupNormalization InstanceNormalization LRN QLinearConv STFT
""")
)
_BATCHED_OPERANDS = {
    "Attention": (0, 1, 2, 3, 4, 5, 6),
    "DeformConv": (0, 2, 4),
    "GridSample": (0, 1),
    "RotaryEmbedding": (0, 1, 2, 3),
    "com.microsoft.SkipLayerNormalization": (0, 1),
    "com.microsoft.SkipSimplifiedLayerNormalization": (0, 1),
}


class Signature(NamedTuple):
    inputs: Sequence[Labels | None]
    """Operands that are None, or beyond the end, must not hold the batch."""
    outputs: Sequence[Labels]
    """The last stands for any further ones."""
    broadcasts: bool = False


def follow_labels(tracker: Tracker, node: ir.Node) -> None:
    try:
        signature = _signature(tracker, node)
    except DeclinedAt:
        raise
    except (Declined, LookupError, TypeError, ValueError) as error:
        raise DeclinedAt(node, f"the batch cannot be followed through it: {error}") from None
    if signature is None or subgraphs(node):
        raise DeclinedAt(node, "it is not known how this operator treats the items of a batch")
    follow(tracker, node, signature)


def follow(tracker: Tracker, node: ir.Node, signature: Signature) -> None:
    operands = list(zip(node.inputs, [*signature.inputs, *[None] * len(node.inputs)], strict=False))
    held = [(v, labels) for v, labels in operands if v in tracker.places]
    if any(labels is None for _, labels in held):
        raise DeclinedAt(node, "a weight or a setting of it would differ from item to item")
    leader, labels = max(held, key=lambda o: tracker.sizes(o[0])[tracker.places[o[0]].axis])
    assert labels is not None
    place = tracker.places[leader]
    label, outputs = labels[place.axis], signature.outputs
    if label is None or label not in outputs[0]:
        raise works_along_batch(node)
    length = tracker.formulas(node.outputs[0])[outputs[0].index(label)]
    for position, (value, own) in enumerate(operands):
        if value is None or own is None:
            continue
        if label in own:
            axis = own.index(label)
        elif value not in tracker.places:
            continue
        elif signature.broadcasts and isinstance(label, int) and isinstance(own[0], int):
            axis = label - own[0]
        else:
            raise DeclinedAt(node, "its operands hold the batch on different axes, so items mix")
        tracker.conform(node, position, Place(axis, place.outer), length, signature.broadcasts)
    for position, value in enumerate(node.outputs):
        if value.name and label in (own := outputs[min(position, len(outputs) - 1)]):
            tracker.places[value] = Place(own.index(label), place.outer)


def aligned(rank: int, along: Sequence[int] = ()) -> list[Hashable]:
    """Labels that count from the last axis, as broadcasting does."""
    return [None if axis in along or axis - rank in along else axis - rank for axis in range(rank)]


def _signature(tracker: Tracker, node: ir.Node) -> Signature | None:
    name = operator(node)
    ranks = [0 if value is None else len(tracker.sizes(value)) for value in node.inputs]
    if name in _BROADCASTING:
        return Signature(
            [*map(aligned, ranks)], [aligned(len(tracker.sizes(node.outputs[0])))], True
        )
    # The second result is the statistics of the whole batch, or positions in it.
    has_more = name in ("BatchNormalization", "MaxPool") and any(map(is_used, node.outputs[1:]))
    is_one_matrix = name == "com.microsoft.Inverse" and ranks[0] < 3
    if (
        has_more
        or is_one_matrix
        or (name == "BatchNormalization" and attribute(node, "training_mode"))
    ):
        raise works_along_batch(node)
    if name in _BATCH_FIRST or name in _BATCHED_OPERANDS or name in LIKE_INPUT:
        first = [
            _first(rank) if n in _BATCHED_OPERANDS.get(name, (0,)) else None
            for n, rank in enumerate(ranks)
        ]
        if name == "Attention" and len(ranks) > 3 and ranks[3] < 4:
            first[3] = None
        if name == "RotaryEmbedding" and len(ranks) > 3:
            first[1:3] = None, None
        return Signature(first, [_first(1)])
    if name in REDUCTIONS or name in ("ArgMax", "ArgMin"):
        return _reduction(node, ranks[0])
    if name in _ALONG:
        labels = aligned(ranks[0], _ALONG[name](node, ranks[0]))
        return Signature([labels] * _DATA_OPERANDS.get(name, 1), [labels])
    return _OTHERS[name](node, ranks) if name in _OTHERS else None


def _first(rank: int) -> Labels:
    return ["batch", *[None] * (rank - 1)]


def _reduction(node: ir.Node, rank: int) -> Signature:
    axes = [attribute(node, "axis")] if node.op_type.startswith("Arg") else parameter(node, "axes")
    labels = aligned(rank, axes or (() if attribute(node, "noop_with_empty_axes") else range(rank)))
    return Signature([labels], [labels if attribute(node, "keepdims") else [*filter(None, labels)]])


def _product(node: ir.Node, ranks: list[int]) -> Signature:
    second = 3 if node.op_type == "QLinearMatMul" else 1
    left, right = ranks[0], ranks[second]
    rows, columns = ["rows"] * (left > 1), ["columns"] * (right > 1)
    operands: list[Labels | None] = [None] * len(ranks)
    operands[0] = [*aligned(max(left - 2, 0)), *rows, None]
    operands[second] = [*aligned(max(right - 2, 0)), None, *columns]
    return Signature(operands, [[*aligned(max(left - 2, right - 2, 0)), *rows, *columns]], True)


def _gemm(node: ir.Node, ranks: list[int]) -> Signature:
    left = [-2, None][:: -1 if attribute(node, "transA") else 1]
    right = [None, -1][:: -1 if attribute(node, "transB") else 1]
    return Signature([left, right, *map(aligned, ranks[2:])], [[-2, -1]], True)


def _einsum(node: ir.Node, ranks: list[int]) -> Signature:
    equation = parse_equation(attribute(node, "equation"), [(None,) * rank for rank in ranks])
    inputs = [[x if term.count(x) == 1 else None for x in term] for term in equation.inputs]
    return Signature(inputs, [equation.output], True)


def _recurrent(node: ir.Node, ranks: list[int]) -> Signature:
    first, is_batch_first = _first(3), attribute(node, "layout")
    state = first if is_batch_first else [None, "batch", None]
    steps = _first(4) if is_batch_first else [None, None, "batch", None]
    return Signature([state, None, None, None, ["batch"], state, state], [steps, state])


def _transpose(node: ir.Node, ranks: list[int]) -> Signature:
    labels = aligned(ranks[0])
    order = attribute(node, "perm") or reversed(range(ranks[0]))
    return Signature([labels], [[labels[axis] for axis in order]])


def _one_hot(node: ir.Node, ranks: list[int]) -> Signature:
    labels, axis = aligned(ranks[0]), attribute(node, "axis") % (ranks[0] + 1)
    return Signature([labels], [[*labels[:axis], None, *labels[axis:]]])


def _from_axis(node: ir.Node, rank: int) -> Sequence[int]:
    return range(attribute(node, "axis") % rank, rank)


def _softmax_axes(node: ir.Node, rank: int) -> Sequence[int]:
    return [attribute(node, "axis")] if (node.version or 13) >= 13 else _from_axis(node, rank)


def _quantised_axes(node: ir.Node, rank: int) -> Sequence[int]:
    scale = named_input(node, 1)
    is_single = scale is not None and scale.shape is not None and all(n == 1 for n in scale.shape)
    return (
        []
        if is_single
        else range(rank)
        if attribute(node, "block_size")
        else [attribute(node, "axis")]
    )


_ALONG: dict[str, Callable[[ir.Node, int], Sequence[int]]] = {
    **dict.fromkeys(
        operator_set("Concat GatherElements LpNormalization ScatterElements Split TopK"),
        lambda node, rank: [attribute(node, "axis")],
    ),
    **dict.fromkeys(("Hardmax", "LogSoftmax", "Softmax"), _softmax_axes),
    **dict.fromkeys(("LayerNormalization", "RMSNormalization"), _from_axis),
    **dict.fromkeys(("DequantizeLinear", "QuantizeLinear"), _quantised_axes),
    "CumSum": lambda node, rank: [int(np.ravel(parameter(node, "axis"))[0])],
    "DynamicQuantizeLinear": lambda node, rank: range(rank),
    "MeanVarianceNormalization": lambda node, rank: attribute(node, "axes"),
    "Trilu": lambda node, rank: [-2, -1],
}
_DATA_OPERANDS = {"Concat": 1 << 12, "GatherElements": 2, "ScatterElements": 3}
_OTHERS: dict[str, Callable[[ir.Node, list[int]], Signature]] = {
    **dict.fromkeys(("MatMul", "MatMulInteger", "QLinearMatMul"), _product),
    **dict.fromkeys(RECURRENT, _recurrent),
    "Einsum": _einsum,
    "Gemm": _gemm,
    "OneHot": _one_hot,
    "Transpose": _transpose,
}
