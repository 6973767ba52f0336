"""Finds the queries that a detector like DETR discards, by their "no object" class."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from onnxfix.graph import Array, producer
from onnxfix.graph.traits import VIEWS
from onnxfix.graph.walks import behind, reach, results_of, sources_of
from onnxfix.runtime.inputs.samples import Tensors

_BOX = 4
# The probability of "no object" from which a query is set apart, and that which it must keep.
_CLEARLY, _STILL = 0.8, 0.5


@dataclass(frozen=True)
class Queries:
    logits: str
    outputs: tuple[str, ...]
    """Those that have a row for each query."""

    def counted(self, expected: Tensors) -> dict[str, Array]:
        kept = ~(_no_object(expected[self.logits]) >= _CLEARLY)
        return {
            name: kept.reshape(*kept.shape, *[1] * (expected[name].ndim - 2))
            for name in self.outputs
            if expected[name].shape[:2] == kept.shape
        }

    def revived(self, expected: Tensors, actual: Tensors) -> int:
        """How many queries are discarded in `expected`, and not in `actual`."""
        want, got = expected[self.logits], actual.get(self.logits)
        if got is None or got.shape != want.shape:
            return 0
        return int(((_no_object(want) >= _CLEARLY) & ~(_no_object(got) > _STILL)).sum())


def find_queries(model: ir.Model, expected: Sequence[Tensors]) -> Queries | None:
    """It takes attention, boxes from a Sigmoid, and logits whose last class wins in most queries.

    If it wins in all, nothing would be left to compare, so none are set apart.
    """
    outputs = {
        name: value
        for value in model.graph.outputs
        if (name := value.name) and all(name in s and s[name].ndim >= 2 for s in expected)
    }
    boxes = [
        name
        for name, value in outputs.items()
        if expected[0][name].shape[2:] == (_BOX,) and producer(behind(value, *VIEWS), "Sigmoid")
    ]
    if len(boxes) != 1:
        return None
    heads = _after_last_attention(model, outputs[boxes[0]])
    rows = [
        name
        for name, value in outputs.items()
        if value in heads and all(s[name].shape[:2] == s[boxes[0]].shape[:2] for s in expected)
    ]
    logits = [name for name in rows if _has_no_object_class([s[name] for s in expected])]
    return Queries(logits[0], tuple(rows)) if len(logits) == 1 else None


def _after_last_attention(model: ir.Model, boxes: ir.Value) -> set[ir.Value]:
    before = set(reach([boxes], sources_of))
    attentions = [
        node.outputs[0]
        for node in model.graph
        if node.outputs[0] in before and node.op_type.endswith(("Softmax", "Attention"))
    ]
    return set(reach(attentions[-1:], results_of))


def _has_no_object_class(samples: list[Array]) -> bool:
    if any(array.ndim != 3 or array.shape[2] < 2 or array.dtype.kind != "f" for array in samples):
        return False
    rows = np.concatenate([array.reshape(-1, array.shape[2]) for array in samples])
    discarded = _no_object(rows) >= _CLEARLY
    # Where each class has a sigmoid of its own, the last is a real one, and mostly negative.
    return not discarded.all() and (discarded & (rows[:, -1] > 0)).mean() > 0.5


@np.errstate(all="ignore")
def _no_object(logits: Array) -> Array:
    wide = logits.astype(np.float64)
    return np.asarray(1 / np.exp(wide - wide[..., -1:]).sum(axis=-1))
