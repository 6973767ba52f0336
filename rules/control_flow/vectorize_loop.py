import numpy as np
import onnx_ir as ir

from onnxfix.graph import Builder, Expr, attribute, is_used, producer
from onnxfix.graph.operators.loops import Carried, Loop, origin_of
from onnxfix.graph.walks import reach
from onnxfix.rewrite import Context, Declined, Lowering

from .._lib import Size, at_least, iota, product
from ._batched import Batch
from ._batched.values import Stacked, Value


class VectorizeLoop(Lowering):
    """Do all iterations of a Loop over boxes at once, with gathers.

    Mask R-CNN pastes each mask into the image in a Loop, Keypoint R-CNN searches each heat map at
    the size of its box, and tf2onnx writes `crop_and_resize` as a Loop. Each has a Resize that
    varies from box to box, which TensorRT cannot build. The tensors whose shapes vary are never
    made: only those of their elements that reach a result are computed. An ArgMax over one goes
    tile by tile, so boxes may have any size.

    No iteration may read what another one made. Results are scan outputs, or appended by Concat.
    """

    name = "vectorize-loop"
    limits = ("loop-carried-shape", "loop-varying-shape")
    example = """
        g (float[N,1,1,4,4] masks, int64[N,2] extents) => (float[N,1,1,2,2] y)
        <bool go = {1}, int64 zero = {0}, int64[2] ones = {1, 1}, int64[2] twos = {2, 2},
         int64[2] zeros = {0, 0}, int64[2] axes = {2, 3}, float[0,1,1,2,2] empty = {},
         int64[1] first = {0}> {
            shape = Shape(masks)
            trips = Gather(shape, zero)
            y = Loop(trips, go, empty) <body = b (int64 i, bool going, float[K,1,1,2,2] so_far)
                => (bool again, float[L,1,1,2,2] longer) {
                again = Identity(going)
                mask = Gather(masks, i)
                extent = Gather(extents, i)
                grown = Add(extent, twos)
                sizes = Concat<axis = 0>(ones, grown)
                resized = Resize<mode = "linear">(mask, , , sizes)
                corner = Slice(resized, zeros, twos, axes)
                row = Unsqueeze(corner, first)
                longer = Concat<axis = 0>(so_far, row)
            }>
        }
    """
    near_miss = """
        g (float[N,1,1,4,4] masks) => (float[N,1,1,2,2] y)
        <bool go = {1}, int64 zero = {0}, int64[4] sizes = {1, 1, 2, 2}> {
            shape = Shape(masks)
            trips = Gather(shape, zero)
            y = Loop(trips, go) <body = b (int64 i, bool going) => (bool again, float[] resized) {
                again = Identity(going)
                mask = Gather(masks, i)
                resized = Resize<mode = "linear">(mask, , , sizes)
            }>
        }
    """

    def detect(self, node: ir.Node, context: Context) -> str | None:
        if (message := super().detect(node, context)) is None:
            return None
        loop = Loop(node)
        if not _only_collects(loop):
            return None
        resizes = any(inner.op_type == "Resize" for inner in loop.varying_shapes())
        # unroll-loop takes more operators, where it can count the iterations.
        return message if resizes or (loop.carried and loop.trips() is None) else None

    def fix(self, node: ir.Node, op: Builder, context: Context) -> list[Expr | None]:
        loop = Loop(node)
        if not _only_collects(loop):
            raise Declined("it may end early, or an iteration reads what those before it made")
        known = loop.trips()
        trips: Size = at_least(op(loop.limit).reshape(1), 0) if known is None else known
        batch = Batch(op, trips, _given(op, loop, trips))
        appended = [_appended(carried) for carried in loop.carried]
        needed = _needed(loop)
        batch.run(node for node in loop.body if needed.intersection(node.outputs))
        joined = [
            _joined(op(carried.initial), batch.rows(op(row).value, op(carried.initial)))
            for carried, row in zip(loop.carried, appended, strict=True)
        ]
        stacks = [batch.rows(step) if is_used(whole) else None for step, whole in loop.scanned]
        return [*joined, *stacks]


def _only_collects(loop: Loop) -> bool:
    if not loop.runs_to_limit or not loop.has_limit or not all(map(_appended, loop.carried)):
        return False
    return _needed(loop).isdisjoint(carried.before for carried in loop.carried)


def _appended(carried: Carried) -> ir.Value | None:
    """What each iteration puts at the end of a tensor."""
    join = producer(origin_of(carried.after), "Concat")
    if join is None or attribute(join, "axis") != 0 or len(join.inputs) != 2:
        return None
    so_far = join.inputs[0]
    while copy := producer(so_far, "Cast", "Identity"):
        if copy.outputs[0].dtype != carried.before.dtype:
            return None
        so_far = copy.inputs[0]
    return join.inputs[1] if so_far is carried.before else None


def _given(op: Builder, loop: Loop, trips: Size) -> dict[ir.Value, Value]:
    counter, condition = loop.body.inputs[:2]
    # Some exporters declare the two as vectors of one.
    given: dict[ir.Value, Value] = {
        counter: Stacked(iota(op, trips).unsqueeze(*range(1, op(counter).rank + 1))),
        condition: op.constant(np.ones([1] * op(condition).rank, bool)),
    }
    return given | {v: op.constant(op(v).numpy()) for v in loop.body.initializers.values()}


def _needed(loop: Loop) -> set[ir.Value]:
    """What one iteration's own results are computed from."""

    def sources(value: ir.Value) -> list[ir.Value | None]:
        node = value.producer()
        return list(node.inputs) if node is not None and node.graph is loop.body else []

    results = [*map(_appended, loop.carried), *(step for step, _ in loop.scanned)]
    return set(reach(results, sources))


def _joined(initial: Expr, rows: Expr) -> Expr:
    trips, length, *rest = rows.sizes()
    flat = rows.squeeze(1) if length == 1 else rows.reshape(product([trips, length]), *rest)
    return flat if initial.shape[0] == 0 else initial.op.Concat(initial, flat, axis=0)
