"""Breaks exact ties between scores the way a candidate did. An engine promises no order there."""

import numpy as np
import onnx_ir as ir

from onnxfix.graph import Array, attribute

_INFINITY = int(np.float32(np.inf).view(np.int32))


def with_ties_broken(node: ir.Node, scores: Array, choice: Array) -> Array:
    """Chosen scores move ahead of their equals by last bits. Unequal ones keep their order."""
    if scores.dtype == np.float64 or not scores.size or np.isnan(scores).any():
        return scores
    axis = attribute(node, "axis")
    sign = np.float32(-1 if node.op_type == "ArgMin" or not attribute(node, "largest", 1) else 1)
    try:
        rows = np.moveaxis(sign * scores.astype(np.float32), axis, -1)
        favour = np.zeros(rows.shape, np.int64)
        kept = choice if choice.ndim == scores.ndim else np.expand_dims(choice, axis)
        kept = np.moveaxis(kept, axis, -1)
        np.put_along_axis(favour, kept, np.arange(kept.shape[-1], 0, -1), -1)
    except (IndexError, ValueError):
        return scores  # it is no choice among these scores, which the comparison will show
    return np.moveaxis(sign * _spread(rows, favour), -1, axis)


def _spread(rows: Array, favour: Array) -> Array:
    order = np.lexsort((favour, rows), axis=-1)
    ascending = np.take_along_axis(rows, order, -1)
    steps = np.abs(ascending).view(np.int32) * np.sign(ascending).astype(np.int64)
    must_rise = np.diff(steps, prepend=steps[..., :1]) > 0
    rises = np.cumsum(must_rise | (np.take_along_axis(favour, order, -1) > 0), -1)
    steps = np.minimum(np.maximum.accumulate(steps - rises, -1) + rises, _INFINITY)
    moved = np.copysign(np.abs(steps).astype(np.int32).view(np.float32), steps.astype(np.float32))
    spread = np.empty_like(rows)
    np.put_along_axis(spread, order, moved, -1)
    return spread
