"""An order in which the nodes can run, kept up to date while rewrites replace some of them.

Rewrites may leave a graph unsorted, and sorting after each would cost the square of its size.
"""

import heapq
import itertools
from collections.abc import Iterable, Iterator

import onnx_ir as ir

from onnxfix.graph.io.load import sort
from onnxfix.graph.scopes import subgraphs
from onnxfix.graph.walks import remembered

_GAP = 1 << 10
"""Between the places of neighbours, so that new nodes seldom move the old ones."""


def dependents(node: ir.Node, model: ir.Model) -> Iterator[ir.Node]:
    """The nodes of the same graph that depend on `node`, in an order that they can run in."""
    if _Order not in (memory := remembered()):
        sort(model)
        memory[_Order] = _Order(model)
    order: _Order = memory[_Order]
    pending: list[tuple[int, int, ir.Node]] = []
    seen: set[ir.Node] = set()
    while True:
        for reader in node.successors():
            if (outer := order.holder(reader, node.graph)) is not None and outer not in seen:
                seen.add(outer)
                if outer not in order.places:
                    order.add([outer])
                heapq.heappush(pending, (order.places[outer], len(seen), outer))
        if not pending:
            return
        node = heapq.heappop(pending)[-1]
        yield node


def note_new_nodes(nodes: Iterable[ir.Node]) -> None:
    """Give new nodes their places, once they are in the graph and have their readers."""
    if (order := remembered().get(_Order)) is not None and not order.add(nodes):
        del remembered()[_Order]


class _Order:
    """A node's place is above those of the nodes that it reads, and of those in its subgraphs."""

    def __init__(self, model: ir.Model) -> None:
        self._owners: dict[ir.Graph | None, ir.Node] = {}
        self.places = dict(zip(self._inner_first(model.graph), itertools.count(0, _GAP)))

    def holder(self, node: ir.Node | None, graph: ir.Graph | None) -> ir.Node | None:
        """The node of `graph` that is `node`, or has it in a subgraph."""
        while node is not None and node.graph is not graph:
            node = self._owners.get(node.graph)
        return node

    def add(self, nodes: Iterable[ir.Node]) -> bool:
        """Places the nodes. Returns False if starting afresh is cheaper, or there is a cycle."""
        pending = list(dict.fromkeys(self._inner_first(nodes)))
        for node in pending:
            self.places[node] = 1 + max(
                (self.places.get(source, 0) for source in node.predecessors()), default=0
            )
        pending.reverse()
        for _ in range(2 * len(self.places)):
            if not pending:
                return True
            node = pending.pop()
            for later in filter(None, (*node.successors(), self._owners.get(node.graph))):
                if self.places.get(later, 0) <= self.places[node]:
                    self.places[later] = self.places[node] + 1
                    pending.append(later)
        return False

    def _inner_first(self, nodes: Iterable[ir.Node]) -> Iterator[ir.Node]:
        for node in nodes:
            for body in subgraphs(node):
                self._owners[body] = node
                yield from self._inner_first(body)
            yield node
