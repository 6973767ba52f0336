"""The before and after of one rewrite, for the HTML report."""

from collections.abc import Callable, Iterable, Mapping

import onnx_ir as ir

from onnxfix.graph import Expr, stored
from onnxfix.results.figures import Box, Picture

_MAX_NODES = 24


def picture(replacements: Mapping[ir.Value, Expr]) -> Picture | None:
    """Call it before the new nodes go into the graph, while they can be told from the old."""
    if not replacements:
        return None
    results = [new.value for new in replacements.values()]
    after, kept = _boxes(results, lambda value: _is_new(value.producer()))
    before, _ = _boxes(replacements, lambda v: v in replacements or _only_feeds(v, kept))
    return Picture(before, after)


def _is_new(node: ir.Node | None) -> bool:
    return node is not None and node.graph is None


def _only_feeds(value: ir.Value, kept: set[ir.Value]) -> bool:
    """Whether a value lies between what the replacement reads and what it replaces."""
    if value in kept:
        return False
    reached = [value]
    for current in reached:
        if current in kept or len(reached) > 4 * _MAX_NODES:
            return current in kept
        node = current.producer()
        reached += [v for v in (node.inputs if node else ()) if v is not None and v not in reached]
    return False


def _boxes(
    results: Iterable[ir.Value], is_inside: Callable[[ir.Value], bool]
) -> tuple[tuple[Box, ...], set[ir.Value]]:
    """The boxes that lead to `results`, and the tensors that they read from outside."""
    boxes: list[Box] = []
    places: dict[ir.Node | ir.Value, int] = {}
    outside: set[ir.Value] = set()
    budget = iter(range(_MAX_NODES))

    def place(value: ir.Value) -> int:
        node = value.producer()
        if node is None or not is_inside(value):
            outside.add(value)
            key, box = value, Box(value.name or "", is_node=False)
        elif node in places:
            return places[node]
        elif next(budget, None) is None:
            key, box = value, Box("more nodes", is_node=False)
        else:
            reads = (place(v) for v in node.inputs if v is not None and stored(v) is None)
            places[node] = add(Box(node.op_type, tuple(dict.fromkeys(reads))))
            return places[node]
        return places[key] if key in places else places.setdefault(key, add(box))

    def add(box: Box) -> int:
        boxes.append(box)
        return len(boxes) - 1

    for result in results:
        place(result)
    return tuple(boxes), outside
