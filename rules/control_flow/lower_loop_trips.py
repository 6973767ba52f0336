import onnx_ir as ir

from onnxfix.graph import Builder, Expr, is_constant, is_used, producer
from onnxfix.graph.operators.loops import Loop
from onnxfix.rewrite import Context, Declined, Lowering
from onnxfix.targets.limits.computed_sizes import NO_SIZE_FROM_LOOP
from onnxfix.targets.limits.selection import has_origin, traced_sources

from .._lib import iota, true_positions
from ._loops import copy_loop, random_nodes


class LowerLoopTrips(Lowering):
    """Give a Loop its true trip count.

    TensorRT sizes a scan output from the trip limit alone: it silently pads the output of a loop
    that ends early, and refuses a loop that has no limit. When the count follows from constants
    and counters, it becomes the limit. Otherwise the loop counts its iterations and the outputs are
    cut to that length; a loop with no limit then runs twice, first only to count. TensorRT 8
    needs a limit that follows from constants and shapes. The rule also supplies the iteration
    number and the condition where TensorRT's parser leaves them undefined.
    """

    name = "lower-loop-trips"
    limits = ("loop-early-exit", "loop-unlimited-scan", "loop-inputs")
    example = """
        g (float[4] x) => (float[2,4] y) <int64 limit = {5}, int64 last = {1}, bool go = {1}> {
            y = Loop(limit, go) <body = b (int64 i, bool going) => (bool again, float[4] row) {
                again = Less(i, last)
                row = Tanh(x)
            }>
        }
    """
    near_miss = """
        g (float[4] x) => (float[5,4] y) <int64 limit = {5}, bool go = {1}> {
            y = Loop(limit, go) <body = b (int64 i, bool going) => (bool again, float[4] row) {
                again = Identity(going)
                row = Tanh(x)
            }>
        }
    """

    def fix(self, node: ir.Node, op: Builder, context: Context) -> dict[ir.Value, Expr]:
        loop = Loop(node)
        if (trips := loop.trips()) is not None:
            return copy_loop(op, loop, op.constant(trips, ir.DataType.INT64)).results
        stacks = [stacked for _, stacked in loop.scanned if is_used(stacked)]
        if not stacks or (loop.has_limit and loop.runs_to_limit):
            return copy_loop(op, loop, counts=not loop.has_limit).results
        is_old = context.target.includes(NO_SIZE_FROM_LOOP)
        if is_old and not _has_known_limit(loop):
            raise Declined("on this release its trip limit must be a constant or an input's size")
        if not loop.has_limit:
            if random_nodes(loop):
                raise Declined("it draws random numbers, so it cannot run twice; give it a limit")
            count = copy_loop(op, loop, counts=True, scans=False).count
            return copy_loop(op, loop, count).results
        copy = copy_loop(op, loop, counts=True)
        if not is_old:
            return copy.results | {v: copy.results[v].slice(0, 0, copy.count) for v in stacks}
        ran = true_positions(op.Less(iota(op, op(loop.limit)), copy.count))
        return copy.results | {v: op.Gather(copy.results[v], ran) for v in stacks}


def _has_known_limit(loop: Loop) -> bool:
    """Whether the limit follows from constants and shapes alone."""
    if loop.limit is None or not loop.has_limit:
        return False
    return not has_origin(loop.limit, _is_run_time_origin)


def _is_run_time_origin(value: ir.Value) -> bool:
    return not (traced_sources(value) or is_constant(value) or producer(value, "Shape", "Size"))
