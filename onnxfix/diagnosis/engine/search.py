"""Chooses the few tensors to look at next, on the way from a wrong tensor to the first one."""

from collections.abc import Iterable

import onnx_ir as ir

from onnxfix.diagnosis.pieces import computed, reads, upstream
from onnxfix.graph.traits import MOVES, SIZE_READERS

PROBES_PER_BUILD = 15
_T = ir.DataType
# Making a quantised tensor an output would change how TensorRT computes it.
_MEASURABLE = (None, _T.FLOAT, _T.FLOAT16, _T.DOUBLE, _T.INT32, _T.INT64, _T.BOOL)


class Search:
    """An error can vanish downstream, so a right tensor does not prove its ancestors right.

    It only makes them unlikely, which keeps the search logarithmic. The search ends when every
    input of the wrong node has been measured in one engine with it, since probes change what is
    fused, and goes on from any that turns out wrong.
    """

    def __init__(self, graph: ir.Graph, wrong: Iterable[str]) -> None:
        self._values = computed(graph)
        self._order = {value: position for position, value in enumerate(self._values.values())}
        self._measurable = {value for value in self._order if value.dtype in _MEASURABLE}
        self._right: set[ir.Value] = set()
        self._beside: set[ir.Value] = set()
        """Those that were right in an engine in which `wrong` was wrong."""
        self._width = PROBES_PER_BUILD
        self.wrong = self._first(wrong)

    def probes(self) -> list[str]:
        """None are left once `wrong` is the first."""
        unmeasured = [value for value in self.sources() if value not in self._right]
        if not unmeasured:
            return [v.name or "" for v in self.sources() if v not in self._beside][: self._width]
        suspects = upstream(unmeasured, lambda value: value not in self._right)
        cleared = upstream(v for v in self._right if self._order[v] < self._order[self.wrong])
        likely = sorted((suspects - cleared) & self._measurable, key=self._order.__getitem__)
        # Integers are mostly shapes, which are seldom wrong and say little about the rest.
        floats = [v for v in likely if v.dtype is None or v.dtype.is_floating_point()]
        # As an output, a tensor that has several readers disturbs fusion least, and a view most.
        made = [v for v in floats if (node := v.producer()) and node.op_type not in MOVES]
        shared = [value for value in made if _readers(value) > 1]
        chosen = shared if len(shared) >= self._width // 2 > 0 else made or floats or likely
        return [value.name or "" for value in _spread(chosen or unmeasured, self._width)]

    def record(self, right: Iterable[str], wrong: Iterable[str]) -> None:
        self._width = PROBES_PER_BUILD
        found, first = {self._values[name] for name in right}, self.wrong
        self.wrong = self._first([first.name or "", *wrong])
        self._beside = found | self._beside if self.wrong is first else found
        self._right = (self._right | found) - {self.wrong}

    def refused(self, probes: list[str]) -> None:
        """TensorRT fails with these as outputs. Fewer are tried, until one is to blame."""
        if len(probes) == 1:
            self.give_up_on(probes)
        self._width = max(len(probes) // 3, 1)

    def give_up_on(self, names: Iterable[str]) -> None:
        """For tensors that TensorRT will not make outputs."""
        self._measurable.difference_update(self._values[name] for name in names)

    def nodes(self) -> list[ir.Node]:
        """The wrong node, after those before it whose results cannot be measured."""
        hidden = upstream([self.wrong], lambda v: v in self._order and v not in self._measurable)
        producers = (value.producer() for value in sorted(hidden, key=self._order.__getitem__))
        return list(dict.fromkeys(node for node in producers if node is not None))

    def sources(self) -> list[ir.Value]:
        read = dict.fromkeys(value for node in self.nodes() for value in reads(node))
        return [value for value in read if value in self._measurable]

    def _first(self, names: Iterable[str]) -> ir.Value:
        return min((self._values[name] for name in names), key=self._order.__getitem__)


def _readers(value: ir.Value) -> int:
    return sum(node.op_type not in SIZE_READERS for node in value.consumers())


def _spread(values: list[ir.Value], count: int) -> list[ir.Value]:
    if len(values) <= count:
        return values
    return [values[len(values) * part // (count + 1)] for part in range(1, count + 1)]
