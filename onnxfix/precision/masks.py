"""Finds where masks meet attention scores.

A mask holds numbers such as -3.4e38, which FP16 turns into infinity and then into NaN. Softmax
gives exactly zero for anything far below the row's largest score, so just there, where the mask is
added or selected, it can be clamped to a number that FP16 has.
"""

import onnx_ir as ir

from onnxfix.graph import is_constant, operator, producer, scalar, stored, walk
from onnxfix.graph.traits import PRODUCTS, SIZE_READERS
from onnxfix.graph.walks import behind, search_back, sources_of
from onnxfix.precision.operators import COPIES, RESHAPES, data_inputs

MASK_VALUE = 49152.0
"""Leaves room for scores up to 16,000, and is coarse enough to absorb those below 16, as the
original constant does in a row that is masked throughout."""
_JOINS = ("Add", "Sub", "Where")
_PASSES = (*RESHAPES, "Transpose", "Max")
_MAX_STEPS = 16

Use = tuple[ir.Node, int]


def mask_sites(graph: ir.Graph) -> dict[Use, list[Use]]:
    """Each operand that joins the scores on their way into a Softmax, and all that do so there."""
    sites = {}
    for node in walk(graph):
        if operator(node) == "Attention" and 3 in data_inputs(node):
            sites[node, 3] = [(node, 3)]
        elif operator(node) == "Softmax":
            joining = _joining(node)
            sites |= dict.fromkeys(joining, joining)
    return sites


def is_given(value: ir.Value) -> bool:
    """Whether the caller supplies it, as callers of decoders do with their additive masks."""
    source = _source(value)
    return source.is_graph_input() and stored(source) is None


def is_padding_mask(value: ir.Value) -> bool:
    """Whether it is an input that its name shows to hold zeros and ones."""
    return is_given(value) and "mask" in (_source(value).name or "").lower()


def _source(value: ir.Value) -> ir.Value:
    return behind(value, *RESHAPES, "Expand", "Slice") or value


def carries_mask(node: ir.Node) -> bool:
    """Whether a huge constant that goes in still stands for infinity when it comes out."""
    if node.op_type == "Mul":
        return any(_is_indicator(value) for value in data_inputs(node).values())
    return node.op_type in COPIES or node.op_type in ("Add", "Clip", "Max", "Min", "Neg", "Sub")


def _is_indicator(value: ir.Value) -> bool:
    """Zeros and ones: from integers or booleans, or an input that is used as `1 - mask`."""
    return not (
        search_back(value, _varying_sources, _is_other_arithmetic)
        or search_back(value, _sources_until_inverted, _is_other_input)
    )


def _varying_sources(value: ir.Value) -> list[ir.Value]:
    node = value.producer()
    return [v for v in data_inputs(node).values() if not is_constant(v)] if node else []


def _sources_until_inverted(value: ir.Value) -> list[ir.Value]:
    inverts = producer(value, "Sub") and any(scalar(source) == 1 for source in sources_of(value))
    return [] if inverts else _varying_sources(value)


def _is_other_arithmetic(value: ir.Value) -> bool:
    return value.producer() is not None and not producer(value, *COPIES, "Add", "Mul", "Neg", "Sub")


def _is_other_input(value: ir.Value) -> bool:
    return value.producer() is None and "mask" not in (value.name or "").lower()


def _joining(softmax: ir.Node) -> list[Use]:
    found: list[Use] = []
    reader, value = softmax, softmax.inputs[0]
    while value is not None and (node := value.producer()) and _feeds_only(value, reader):
        operands = data_inputs(node)
        scores = [i for i, operand in operands.items() if _is_score(operand)]
        if operator(node) in _JOINS or (operator(node) == "Max" and len(operands) == 2):
            found += [(node, i) for i in operands if i not in scores[:1]]
        elif operator(node) not in _PASSES:
            break
        reader, value = node, operands[scores[0]] if scores else None
        if value is None and operator(node) in _PASSES:
            value = next((v for v in operands.values() if not is_constant(v)), None)
    return found


def _feeds_only(value: ir.Value, reader: ir.Node) -> bool:
    others = (node for node in value.consumers() if node is not reader)
    return not value.is_graph_output() and all(node.op_type in SIZE_READERS for node in others)


def _is_score(value: ir.Value) -> bool:
    """Whether a product lies a few steps before it."""
    level = {value}
    for _ in range(_MAX_STEPS):
        nodes = set(filter(None, map(ir.Value.producer, level)))
        if any(operator(node) in PRODUCTS for node in nodes):
            return True
        level = {v for node in nodes if _keeps_scores(node) for v in data_inputs(node).values()}
    return False


def _keeps_scores(node: ir.Node) -> bool:
    scales = operator(node) in ("Div", "Mul") and any(scalar(v) is not None for v in node.inputs)
    return scales or operator(node) in (*_JOINS, *_PASSES, "Tanh")
