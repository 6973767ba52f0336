"""Pairs the tensors of two models by their values, so that names and structure may differ."""

import math
from collections import defaultdict
from collections.abc import Collection

import numpy as np
import onnx_ir as ir

from onnxfix.diagnosis.conclusion import JUMP
from onnxfix.diagnosis.pieces import computed, reads, upstream
from onnxfix.diagnosis.sampled_model import SampledModel
from onnxfix.diagnosis.survey import Survey, distances

# Unrelated tensors are about 1.4 apart.
RELATED = 0.5
_NOISE = 1e-6


class Side:
    """One of the two models, with the nearest tensor in the other for each of its own."""

    def __init__(self, sampled: SampledModel, own: Survey, other: Survey, tolerance: float) -> None:
        self.sampled, self.survey, self.tolerance = sampled, own, tolerance
        self.values = {name: v for name, v in computed(sampled.graph).items() if name in own}
        self.nearest = _nearest(own, other)

    def error(self, value: ir.Value) -> float:
        return self.nearest.get(value.name or "", ("", 0.0))[1]

    def is_unpaired(self, value: ir.Value) -> bool:
        return self.error(value) > self.tolerance

    def same(self, name: str | None, other: "Side", other_name: str | None) -> bool:
        ours, theirs = self.survey.get(name or ""), other.survey.get(other_name or "")
        return ours is not None and theirs is not None and ours.distance(theirs) <= self.tolerance

    def sources(self, value: ir.Value) -> list[ir.Value]:
        """What its node reads, apart from constants."""
        node = value.producer()
        return [v for v in (reads(node) if node else ()) if v.name in self.survey]

    def strayed(self, other: "Side") -> list[ir.Value]:
        """Tensors that both models compute in the same way, with results near but not the same.

        The steps inside a block that was merely rewritten have no such partner.
        """
        found = []
        for name, value in self.values.items():
            partner, error = self.nearest[name]
            mutual = partner in other.values and other.nearest[partner][0] == name
            near = mutual and self.tolerance < error < RELATED
            if near and op_type(value) == op_type(other.values[partner]):
                found.append(value)
        return found

    def roots(self, wrong: Collection[ir.Value]) -> list[ir.Value]:
        """Where the differences in `wrong` begin, in the order of the graph."""
        region = upstream(wrong, self.is_unpaired)
        begins = (v for v in self.values.values() if v in region)
        return [self._start(v) for v in begins if region.isdisjoint(self.sources(v))]

    def _start(self, value: ir.Value) -> ir.Value:
        """An error that only crept over the tolerance here began where it last jumped."""
        current = value
        while sources := self.sources(current):
            source = max(sources, key=self.error)
            if self.error(current) > JUMP * max(self.error(source), _NOISE):
                return current
            if self.error(source) <= _NOISE:
                break
            current = source
        return value


def op_type(value: ir.Value) -> str | None:
    node = value.producer()
    return node.op_type if node is not None else None


def _nearest(own: Survey, other: Survey) -> dict[str, tuple[str, float]]:
    groups = defaultdict(list)
    for name, summary in other.items():
        groups[summary.shape, summary.infinities].append(name)
    sketches = {key: np.stack([other[n].sketch for n in names]) for key, names in groups.items()}
    found = {}
    for name, summary in own.items():
        key = summary.shape, summary.infinities
        if name in other and summary.distance(other[name]) == 0:
            found[name] = name, 0.0
        elif key not in sketches:
            found[name] = "", math.inf
        else:
            errors = distances(summary.sketch, sketches[key])
            found[name] = groups[key][errors.argmin()], float(errors.min())
    return found
