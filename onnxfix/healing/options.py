"""Which cures to try on some nodes, the cheapest first, and where a model repeats them."""

import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence

import onnx_ir as ir

from onnxfix.diagnosis.pieces import computed, reads, upstream
from onnxfix.graph import dims, is_constant, operator, with_inner
from onnxfix.graph.traits import PRODUCTS, SIZE_READERS
from onnxfix.healing.cures import BARRIER, LOWERINGS, Cure, suits
from onnxfix.healing.rewrites import FP32, SPLIT_GROUPS

Treatment = tuple[Cure, ...]
"""Cures that are tried together."""

_BARRIERS_TRIED = 4
_LOWERINGS_TRIED = 4
_GUESSED_SIZE = 64
_CURES_NAMED = 3
_READERS_COMPARED = 3
_REPLACEMENTS = (SPLIT_GROUPS, *LOWERINGS)


def listed(cures: Treatment) -> str:
    more = f" and {len(cures) - _CURES_NAMED} more" if len(cures) > _CURES_NAMED else ""
    return ", ".join(map(str, cures[:_CURES_NAMED])) + more


def treatments(nodes: Sequence[ir.Node]) -> list[Treatment]:
    """The last of `nodes` is the likeliest cause. A barrier is cheap where its tensor is small."""
    read = [value for node in reversed(nodes) for value in reads(node)]
    inner = [value for value in dict.fromkeys(read) if value.producer() and not is_constant(value)]
    places = [*sorted(inner, key=_cost)[:_BARRIERS_TRIED], nodes[-1].outputs[0]]
    found = [_at(BARRIER, [value]) for value in places]
    around = dict.fromkeys([*filter(None, (value.producer() for value in inner)), *nodes])
    found += [
        _at(FP32, [node.outputs[0] for node in region if suits(FP32, node)])
        for region in (nodes[-1:], around)
    ]
    found += _replacements(reversed(nodes))
    return [treatment for treatment in dict.fromkeys(found) if treatment]


def blankets(graph: ir.Graph, wrong: str) -> list[list[Treatment]]:
    """Last resorts, each in parts that may be dropped later. They cover every node that `wrong`
    is computed from, or shares an input with: a kernel can spoil memory that is not its own."""
    value = computed(graph)[wrong]
    earlier = upstream([value])
    nodes = [node for node in graph if not earlier.isdisjoint([*node.inputs, *node.outputs])]
    places: dict[Hashable, dict[ir.Value, None]] = defaultdict(dict)
    for node in (node for node in nodes if node.op_type in PRODUCTS):
        for place in (*reads(node), *node.outputs):
            if place.producer() and not is_constant(place):
                places[_surroundings(place)][place] = None
    found = [[treatment + repeated(graph, treatment)] for treatment in _replacements(nodes)]
    return [*found, *[[_at(BARRIER, values) for values in places.values()]] * bool(places)]


def twins(graph: ir.Graph, tensor: str) -> list[str]:
    """The tensors that stand where this one does, in the model's other layers."""
    return _alike(graph, tensor, _surroundings)


def repeated(graph: ir.Graph, treatment: Treatment) -> Treatment:
    """The same cures at the twins of their tensors. Groups are split throughout the model."""
    values, found = computed(graph), list[Cure]()
    for cure in treatment:
        if cure.rule == SPLIT_GROUPS:
            names = [n for n, v in values.items() if (p := v.producer()) and suits(cure.rule, p)]
        else:
            names = [*twins(graph, cure.tensor), *_alike(graph, cure.tensor, _use)]
        found += [Cure(cure.rule, name) for name in names]
    return tuple(cure for cure in dict.fromkeys(found) if cure not in treatment)


def _alike(graph: ir.Graph, tensor: str, key: Callable[[ir.Value], Hashable]) -> list[str]:
    values = computed(graph)
    if tensor not in values:
        return []
    own = key(values[tensor])
    return [name for name, value in values.items() if name != tensor and key(value) == own]


def _replacements(nodes: Iterable[ir.Node]) -> list[Treatment]:
    found: dict[tuple[str, str], list[ir.Value]] = defaultdict(list)
    for node in (inner for holder in nodes for inner in with_inner(holder)):
        for rule in (rule for rule in _REPLACEMENTS if suits(rule, node)):
            found[rule, operator(node)].append(node.outputs[0])
    return [_at(rule, values) for (rule, _), values in found.items()][:_LOWERINGS_TRIED]


def _at(rule: str, values: Iterable[ir.Value]) -> Treatment:
    return tuple(Cure(rule, value.name or "") for value in values)


def _cost(value: ir.Value) -> tuple[bool, int]:
    """Integers are mostly sizes, which a barrier would take away from the host."""
    is_integer = value.dtype is not None and not value.dtype.is_floating_point()
    return is_integer, math.prod(size or _GUESSED_SIZE for size in dims(value) or ())


def _surroundings(value: ir.Value) -> Hashable:
    def ancestry(value: ir.Value | None, depth: int) -> Hashable:
        node = value.producer() if value is not None and not is_constant(value) else None
        if node is None:
            return None
        return operator(node), tuple(ancestry(v, depth - 1) for v in node.inputs if depth)

    readers = {operator(node) for node in value.consumers()} - {"Shape"}
    return value.dtype, ancestry(value, 2), frozenset(readers)


def _use(value: ir.Value) -> Hashable:
    """The first layer of a stack has other ancestors than the rest, but the same readers."""

    def posterity(value: ir.Value, depth: int) -> Hashable:
        readers = (node for node in value.consumers() if depth and node.op_type not in SIZE_READERS)
        return frozenset((operator(n), posterity(n.outputs[0], depth - 1)) for n in readers)

    node = value.producer()
    return value.dtype, node and operator(node), posterity(value, _READERS_COMPARED)
