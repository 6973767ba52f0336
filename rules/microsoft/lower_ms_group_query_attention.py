import numpy as np
import onnx_ir as ir

from onnxfix.graph import Builder, Expr, attribute
from onnxfix.rewrite import Context, Declined
from onnxfix.targets.limit import MISSING_OPERATOR

from .._lib import INT64
from ._attention import count, merge_heads, scores_of, split_heads
from ._common import MicrosoftLowering, decline_unknown_parts, microsoft, with_header
from ._rotary import rotate

_SETTINGS = (
    *("num_heads", "kv_num_heads", "scale", "softcap", "local_window_size", "smooth_softmax"),
    *("do_rotary", "rotary_interleaved", "causal", "qk_norm_epsilon"),
)


class LowerMsGroupQueryAttention(MicrosoftLowering):
    """Write out onnxruntime's GroupQueryAttention.

    TensorRT has at most a plugin for it. The rewrite is causal attention over a cache whose used
    length differs within the batch, with packed inputs, rotary embedding, a local window, a soft
    cap, an attention bias and head sinks. It copies the cache at each step, which onnxruntime can
    avoid. Quantised caches and normalised queries or keys are declined.
    """

    name = "lower-ms-group-query-attention"
    operators = microsoft("GroupQueryAttention")
    limits = (MISSING_OPERATOR, "microsoft-plugin")
    example = with_header("""
        g (float[1,1,16] q, float[1,1,8] k, float[1,1,8] v, float[1,1,2,8] pk, float[1,1,2,8] pv)
        => (float[1,1,16] y, float[1,1,3,8] keys, float[1,1,3,8] values)
        <int32[1] last = {2}, int32 n = {3}> {
            y, keys, values = com.microsoft.GroupQueryAttention<num_heads=2, kv_num_heads=1>(
                q, k, v, pk, pv, last, n)
        }
    """)

    def fix(self, node: ir.Node, op: Builder, context: Context) -> list[Expr]:
        decline_unknown_parts(op, 12, *_SETTINGS)
        heads, kv_heads = attribute(node, "num_heads"), attribute(node, "kv_num_heads")
        if not (heads and kv_heads and attribute(node, "causal", 1)):
            raise Declined("it is not causal, or does not give its numbers of heads")
        query, key, value = _inputs(op, heads, kv_heads)
        tokens, total = op.vector(query.dim(2)), op.input(6).cast(INT64).reshape(1)
        lengths = op.input(5).cast(INT64).reshape(-1, 1) + 1
        earlier = op.Where(op.Equal(tokens, total), 0, lengths - tokens)
        positions = earlier + count(query, 2)
        if attribute(node, "do_rotary"):
            query, key = (_rotated(x, positions) for x in (query, key))
        key = _cached(key, op.optional_input(3), earlier, total)
        value = _cached(value, op.optional_input(4), earlier, total)
        shared = np.arange(heads) // (heads // kv_heads)
        keys, values = (
            x if heads == kv_heads else op.Gather(x, shared, axis=1) for x in (key, value)
        )
        weights = _weights(scores_of(query, keys), positions, lengths)
        return [merge_heads(weights @ values), key, value]


def _inputs(op: Builder, heads: int, kv_heads: int) -> list[Expr]:
    counts = [heads, kv_heads, kv_heads]
    if op.optional_input(1) is not None:
        return [split_heads(op.input(position), n) for position, n in enumerate(counts)]
    return op.call("Split", split_heads(op.input(0), sum(counts)), split=counts, axis=1, outputs=3)


def _rotated(x: Expr, positions: Expr) -> Expr:
    op = x.op
    given, interleaved = op.optional_input(9), bool(attribute(op.node, "rotary_interleaved"))
    return rotate(x, positions if given is None else given, op.input(7), op.input(8), interleaved)


def _cached(new: Expr, past: Expr | None, earlier: Expr, total: Expr) -> Expr:
    """Each sequence's `earlier` entries of the cache, then its new ones, then zeros."""
    if past is None:
        return new
    op, held, added = new.op, past.dim(2), new.dim(2)
    slots = op.Range(0, op.Max(total, op.vector(held)).reshape(), 1)
    sources = op.Where(slots < earlier, slots, op.Min(slots - earlier, op.vector(added)) + held)
    pool = op.Pad(op.Concat(past, new, axis=2), [0, 0, 0, 0, 0, 0, 1, 0])
    everywhere = op.Expand(sources.unsqueeze(1, 3), op.vector(1, new.dim(1), 1, new.dim(3)))
    cache = op.GatherElements(pool, everywhere, axis=2)
    cache.value.shape = ir.Shape([*new.shape[:2], None, new.shape[3]])
    return cache


def _weights(scores: Expr, positions: Expr, lengths: Expr) -> Expr:
    op, node = scores.op, scores.op.node
    if cap := attribute(node, "softcap"):
        scores = op.Tanh(scores / cap) * cap
    if (bias := op.optional_input(10)) is not None:
        room = op.vector(*[0] * 7, op.vector(scores.dim(3)) - bias.dim(3))
        scores = scores + op.Pad(bias, room)
    slots, own = count(scores, 3), positions.unsqueeze(1, 3)
    hidden = (slots > own) | ~(slots < lengths.unsqueeze(1, 3))
    if (window := attribute(node, "local_window_size", -1)) >= 0:
        hidden = hidden | (slots < own - window + 1)
    scores = op.Where(hidden, scores.dtype.min, scores)
    sink = op.optional_input(11)
    if sink is None and attribute(node, "smooth_softmax") != 1:
        return op.Softmax(scores, axis=-1)
    extra = op.constant(0, scores.dtype) if sink is None else sink.unsqueeze(1, 2)
    peak = op.Max(op.ReduceMax(scores, axes=[-1]), extra)
    powers = op.Exp(scores - peak)
    return powers / (op.ReduceSum(powers, axes=[-1]) + op.Exp(extra - peak))
