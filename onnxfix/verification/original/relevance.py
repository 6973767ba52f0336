"""Which elements of the outputs a task reads. Rounding may spoil the others."""

import math
from dataclasses import dataclass, replace

import numpy as np

from onnxfix.graph import Array
from onnxfix.runtime.inputs.samples import Tensors
from onnxfix.verification.compare import Difference, SetApart, difference
from onnxfix.verification.original.padding import Padding
from onnxfix.verification.original.queries import Queries


@dataclass(frozen=True)
class Relevance:
    """It goes by the original's names. By default everything counts."""

    paddings: tuple[Padding, ...] = ()
    queries: Queries | None = None

    def counted(self, feeds: Tensors, expected: Tensors) -> dict[str, Array]:
        """Booleans in the shape of each output of which only some elements count."""
        found = self.queries.counted(expected) if self.queries else {}
        for padding in self.paddings:
            found = padding.counted(feeds, expected) | found
        partial = (name for name, counts in found.items() if not counts.all())
        return {name: np.broadcast_to(found[name], expected[name].shape) for name in partial}

    def differences(self, feeds: Tensors, expected: Tensors, actual: Tensors) -> list[Difference]:
        """One for each of the `expected` outputs, over the elements that count."""
        counted = self.counted(feeds, expected)
        return [self._difference(name, counted.get(name), expected, actual) for name in expected]

    def _difference(
        self, name: str, counts: Array | None, expected: Tensors, actual: Tensors
    ) -> Difference:
        want, got, queries = expected[name], actual.get(name), self.queries
        if counts is None or got is None or got.shape != want.shape:
            return difference(name, want, got)
        if queries and name == queries.logits and (revived := queries.revived(expected, actual)):
            problem = f"keeps {revived} of the queries that the original discards"
            return Difference(name, math.inf, problem=problem)
        what = "discarded queries" if queries and name in queries.outputs else "padded positions"
        apart = SetApart(what, difference(name, want[~counts], got[~counts]))
        return replace(difference(name, want[counts], got[counts]), apart=apart)
