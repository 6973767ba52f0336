from typing import NamedTuple

import onnx_ir as ir

from onnxfix.graph import Builder, Expr, attribute, scalar
from onnxfix.rewrite import Context, Lowering

from .._lib import INT32, Size, as_scalar, extreme, filled, iota
from .._lib.scans import repeat

_MOST_UNROLLED = 4


class LowerNms(Lowering):
    """Compute NonMaxSuppression as greedy selection in a Loop.

    TensorRT-RTX parses NonMaxSuppression and then has no implementation of it. Each pass keeps the
    best remaining box of every batch and class, and drops the boxes that overlap it. Memory is
    linear in the number of scores, so there is no size limit. Time grows with the most boxes kept
    for any one class: a score threshold or a small `max_output_boxes_per_class` keeps it short.
    """

    name = "lower-nms"
    operators = ("NonMaxSuppression",)
    example = """
        g (float[2,20,4] boxes, float[2,3,20] scores) => (int64[K,3] y)
        <int64[1] most = {10}, float[1] overlap = {0.25}> {
            y = NonMaxSuppression(boxes, scores, most, overlap)
        }"""

    def fix(self, node: ir.Node, op: Builder, context: Context) -> Expr:
        boxes, scores = op.input(0), op.input(1)
        most, overlap, least_score = (_setting(op, position) for position in (2, 3, 4))
        most = as_scalar(op, 0) if most is None else most
        overlap = op.constant(0, scores.dtype) if overlap is None else overlap

        # A lane with nothing left picks an extra box, at index `count`, that is never a candidate.
        count = scores.dim(2)
        boxes, scores = op.Pad(boxes, [0, 0, 0, 0, 1, 0]), op.Pad(scores, [0, 0, 0, 0, 0, 1])
        indices = iota(op, count + 1)
        is_box = op.Expand(indices < count, op.Shape(scores))
        alive = is_box if least_score is None else is_box & (scores > least_score)
        corners = _corners(boxes, attribute(node, "center_point_box"))
        everyone = _Boxes(*(side.unsqueeze(1) for side in corners))
        passes = _passes(op, most, count)
        slots = iota(op, passes)

        def keep_best(step: Expr, flags: Expr, picks: Expr) -> list[Expr]:
            alive = (flags > 0) & (step < most)
            top = op.ReduceMax(op.Where(alive, scores, extreme(scores, highest=False)), axes=[2])
            is_top = alive & op.Equal(scores, top)
            best = op.ReduceMin(op.Where(is_top, indices, count), axes=[2])
            chosen = (op.GatherElements(side, best.squeeze(2), axis=1) for side in corners)
            dropped = _overlaps(_Boxes(*(side.unsqueeze(2) for side in chosen)), everyone, overlap)
            alive &= ~(dropped | op.Equal(indices, best))
            return [alive.cast(INT32), op.Where(op.Equal(slots, step), best, picks)]

        def any_alive(flags: Expr, picks: Expr) -> Expr:
            return op.ReduceMax(flags, keepdims=0) > 0

        flags = alive.cast(INT32)
        flags.value.shape = ir.Shape(scores.shape)
        nothing = filled(op, 0, scores.dim(0), scores.dim(1), passes) + count
        _, picks = repeat(op, passes, [flags, nothing], keep_best, any_alive, _MOST_UNROLLED)
        kept = op.NonZero(picks < count).transpose([1, 0])
        return op.Concat(kept.slice(1, 0, 2), op.GatherND(picks, kept).unsqueeze(1), axis=1)


class _Boxes(NamedTuple):
    left: Expr
    top: Expr
    right: Expr
    bottom: Expr

    def area(self) -> Expr:
        return (self.right - self.left) * (self.bottom - self.top)


def _setting(op: Builder, position: int) -> Expr | None:
    value = op.optional_input(position)
    return None if value is None else value.reshape()


def _passes(op: Builder, most: Expr, count: Size) -> Size:
    """The trip count, at least 1. It ignores a run-time `most`, which would need a profile."""
    limit = scalar(most.value)
    limit = INT32.max if limit is None else min(limit, INT32.max)
    if isinstance(count, int):
        return max(min(int(limit), count), 1)
    return op.Max(op.Min(count, limit), 1)


def _corners(boxes: Expr, centered: bool) -> _Boxes:
    op = boxes.op
    a, b, c, d = (op.Gather(boxes, column, axis=2) for column in range(4))
    if centered:
        return _Boxes(a - c / 2, b - d / 2, a + c / 2, b + d / 2)
    return _Boxes(op.Min(b, d), op.Min(a, c), op.Max(b, d), op.Max(a, c))


def _overlaps(a: _Boxes, b: _Boxes, threshold: Expr) -> Expr:
    op = threshold.op
    width = op.Min(a.right, b.right) - op.Max(a.left, b.left)
    height = op.Min(a.bottom, b.bottom) - op.Max(a.top, b.top)
    shared = width * height
    return (width > 0) & (height > 0) & (shared / (a.area() + b.area() - shared) > threshold)
