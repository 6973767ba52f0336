import numpy as np
import onnx_ir as ir

from onnxfix.graph import Builder, Expr, is_used, operator, subgraphs
from onnxfix.graph.editing.copying import Copier
from onnxfix.graph.operators.loops import Loop
from onnxfix.rewrite import Context, Declined, Lowering, Stage
from onnxfix.targets import Target
from onnxfix.targets.limit import violations

from ._loops import random_nodes

MAX_NODES = 4096


class UnrollLoop(Lowering):
    """Write out the iterations of a Loop whose shapes change from one to the next.

    In TensorRT every tensor in a loop keeps its shape, and none is a sequence. Unrolling lifts
    both limits when the trip count follows from constants and counters. The result may have up to
    4,096 nodes, and takes longer to build.
    """

    name = "unroll-loop"
    stage = Stage.FALLBACK
    operators = ("Loop",)
    limits = ("loop-carried-shape", "loop-varying-shape", "carried-sequence")
    example = """
        g (float[2] x) => (float[8] y) <int64 trips = {3}, bool go = {1}> {
            y = Loop(trips, go, x) <
                body = b (int64 i, bool going, float[K] so_far) => (bool again, float[L] longer) {
                    again = Identity(going)
                    longer = Concat<axis = 0>(so_far, x)
                }>
        }
    """
    near_miss = """
        g (float[2] x) => (float[2] y) <int64 trips = {3}, bool go = {1}> {
            y = Loop(trips, go, x) <
                body = b (int64 i, bool going, float[2] so_far) => (bool again, float[2] sum) {
                    again = Identity(going)
                    sum = Add(so_far, x)
                }>
        }
    """

    def fix(self, node: ir.Node, op: Builder, context: Context) -> list[Expr | None]:
        loop = Loop(node)
        if (trips := loop.trips()) is None:
            raise Declined(
                "its trip count is only known at run time; export it with a constant one, keep "
                "its tensors at their largest size, or run the loop outside the engine"
            )
        if trips * _unrolled_size(loop.body, context.target) > MAX_NODES:
            raise Declined(f"its {trips} iterations would make more than {MAX_NODES} nodes")
        if any("seed" in inner.attributes for inner in random_nodes(loop)):
            raise Declined("each copy of a seeded random node would draw the same numbers")
        state = [op(carried.initial) for carried in loop.carried]
        rows: list[list[Expr]] = []
        for iteration in range(trips):
            counters = [op.constant(np.int64(iteration)), op.constant(np.True_)]
            shaped = map(_shaped_like, counters, loop.body.inputs)
            _, *results = Copier(op).graph(loop.body, [*shaped, *state])
            state, row = results[: len(state)], results[len(state) :]
            rows.append(row)
        stacks = [
            _stack(op, [row[position] for row in rows], step) if is_used(stacked) else None
            for position, (step, stacked) in enumerate(loop.scanned)
        ]
        return [*state, *stacks]


def _unrolled_size(graph: ir.Graph, target: Target) -> int:
    """How many nodes it has once the loops in it are unrolled too."""
    size = 0
    for node in graph:
        broken = violations(node, target) if operator(node) == "Loop" else []
        unrolls = any(limit.name in UnrollLoop.limits for limit in broken)
        copies = (Loop(node).trips() or 1) if unrolls else 1
        size += 1 + copies * sum(_unrolled_size(body, target) for body in subgraphs(node))
    return size


def _shaped_like(counter: Expr, formal: ir.Value) -> Expr:
    """Some exporters declare the iteration number and the condition as vectors of one."""
    return counter.op.constant(counter.numpy().reshape([1] * len(formal.shape or ())))


def _stack(op: Builder, rows: list[Expr], step: ir.Value) -> Expr:
    if not rows:
        sizes = map(op(step).static_dim, range(op(step).rank))
        return op.constant(np.zeros([0, *sizes]), op(step).dtype)
    return op.Concat(*(row.unsqueeze(0) for row in rows), axis=0)
