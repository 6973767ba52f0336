"""Attention as onnxruntime's CPU kernels compute it. Tensors are [batch, heads, tokens, size]."""

import math

from onnxfix.graph import Expr, attribute
from onnxfix.rewrite import Declined

from .._lib import FLOAT, INT64, quotient


def split_heads(x: Expr, heads: int) -> Expr:
    return x.reshape(0, 0, heads, quotient(x.dim(2), heads)).transpose([0, 2, 1, 3])


def merge_heads(x: Expr) -> Expr:
    heads, size = x.shape[1], x.shape[3]
    return x.transpose([0, 2, 1, 3]).reshape(0, 0, heads * size if heads and size else -1)


def count(x: Expr, axis: int) -> Expr:
    """0, 1, 2... for an axis of `x`."""
    return x.op.Range(0, x.op.vector(x.dim(axis)).reshape(), 1)


def scores_of(query: Expr, key: Expr) -> Expr:
    op, scores = query.op, query @ key.transpose([0, 1, 3, 2])
    if scale := attribute(op.node, "scale"):
        return scores * scale
    if isinstance(size := query.dim(3), int):
        return scores * (1 / math.sqrt(size))
    return scores / op.Sqrt(size.cast(scores.dtype))


def attend(
    query: Expr, key: Expr, value: Expr, mask: Expr | None, bias: Expr | None, past: int | Expr
) -> Expr:
    """`key` and `value` start with `past` tokens from earlier steps."""
    op, scores = query.op, scores_of(query, key)
    if mask is not None and (kept := _kept_keys(mask, key)) is not None:
        penalty = op.constant(attribute(op.node, "mask_filter_value", -10000.0), FLOAT)
        penalties = op.Where(kept, 0.0, op.Max(penalty, scores.dtype.min)).cast(scores.dtype)
        bias = penalties if bias is None else bias + penalties
    if bias is not None:
        scores = scores + bias
    if attribute(op.node, "unidirectional") and query.shape[2] != 1:
        rows = count(query, 2).unsqueeze(1)
        # onnxruntime lets the last query see every key, even if there are more keys than queries.
        hidden = (count(key, 2) > rows + past) & (rows < query.dim(2) - 1)
        scores = op.Where(hidden, scores.dtype.min, scores)
    return merge_heads(op.Softmax(scores, axis=-1) @ value)


def _kept_keys(mask: Expr, key: Expr) -> Expr | None:
    """Which keys each query may see, for scores of [batch, heads, queries, keys]."""
    if mask.rank == 1:
        return _kept_between(mask, key).unsqueeze(1, 2)
    if mask.rank == 2:
        return _kept_in_rows(mask)
    if mask.rank == 3:
        return (mask > 0).unsqueeze(1)
    raise Declined("onnxruntime's CPU kernel takes no mask of rank 4 to check a rewrite against")


def _kept_in_rows(mask: Expr) -> Expr | None:
    """onnxruntime ignores a mask of one column."""
    if isinstance(width := mask.dim(1), int):
        return None if width == 1 else (mask > 0).unsqueeze(1, 2)
    return ((mask > 0) | (width < 2)).unsqueeze(1, 2)


def _kept_between(mask: Expr, key: Expr) -> Expr:
    """The mask holds where each sequence ends, and may go on with where each starts."""
    op, batch = mask.op, key.dim(0)
    bounds = op.Concat(mask, mask * 0, axis=0).cast(INT64).unsqueeze(1)
    ends, starts = bounds.slice(0, 0, batch), bounds.slice(0, batch, batch * 2)
    positions = count(key, 2)
    return (positions < ends) & ~(positions < starts)
