from collections.abc import Iterator

import numpy as np
import onnx_ir as ir

from onnxfix.graph import Builder, Expr, attribute, is_used, named_input, producer, walk
from onnxfix.graph.dimensions import Dimension, sizes_of
from onnxfix.graph.editing.copying import Copier, fresh_input
from onnxfix.graph.operators.branches import is_container
from onnxfix.graph.operators.loops import Carried, Loop, origin_of
from onnxfix.rewrite import Context, Lowering

from ._elements import elements, known_elements


class LowerAppendedSequence(Lowering):
    """Turn a list that a Loop appends to, and that is then concatenated, into a scan output.

    This is how PyTorch exports `outputs.append(...)` followed by `torch.stack` or `torch.cat`. The
    loop stays a loop, so its trip count may be dynamic. The elements must all have one shape.
    """

    name = "lower-appended-sequence"
    operators = ("Loop",)
    limits = ("carried-sequence",)
    example = """
        g (float[3,4] x) => (float[3,4] y) <int64 trips = {3}, bool go = {1}> {
            empty = SequenceEmpty<dtype = 1>()
            rows = Loop(trips, go, empty) <body = b (int64 i, bool going, seq(float[4]) so_far)
                => (bool again, seq(float[4]) longer) {
                    again = Identity(going)
                    row = Gather(x, i)
                    longer = SequenceInsert(so_far, row)
                }>
            y = ConcatFromSequence<axis = 0, new_axis = 1>(rows)
        }
    """
    near_miss = """
        g (float[3,4] x) => (float[3,4] y) <int64 trips = {3}, bool go = {1}> {
            y = Loop(trips, go) <body = b (int64 i, bool going) => (bool again, float[4] row) {
                again = Identity(going)
                row = Gather(x, i)
            }>
        }
    """

    def detect(self, node: ir.Node, context: Context) -> str | None:
        message, loop = super().detect(node, context), Loop(node)
        lists = [carried for carried in loop.carried if is_container(carried.before)]
        return message if message and lists and all(_appended(c, loop) for c in lists) else None

    def fix(self, node: ir.Node, op: Builder, context: Context) -> dict[ir.Value, Expr]:
        loop = Loop(node)
        lists = [carried for carried in loop.carried if is_container(carried.before)]
        kept = [carried for carried in loop.carried if carried not in lists]
        steps = [*(step for step, _ in loop.scanned), *(_appended(c, loop) for c in lists)]
        formals = [*loop.body.inputs[:2], *(carried.before for carried in kept)]

        def body(*inputs: Expr) -> list[Expr]:
            # The copies of the appends read the initial lists, and are dropped as dead.
            copier, bound = Copier(op), dict(zip(formals, inputs, strict=True))
            bound |= {carried.before: op(carried.initial) for carried in lists}
            copier.nodes(loop.body, [bound[value] for value in loop.body.inputs])
            results = (loop.body.outputs[0], *(carried.after for carried in kept), *steps)
            return [copier.required(value) for value in results]

        results = op.call(
            "Loop",
            loop.limit,
            loop.condition or op.constant(np.True_),
            *(carried.initial for carried in kept),
            body=op.subgraph([fresh_input(value) for value in formals], body),
            outputs=len(kept) + len(steps),
        )
        originals = [*(carried.final for carried in kept), *(old for _, old in loop.scanned)]
        pairs = zip(originals, results, strict=False)
        replacements = {old: new for old, new in pairs if old is not None and is_used(old)}
        for carried, stacked in zip(lists, results[len(originals) :], strict=True):
            for reader in carried.final.consumers() if carried.final else ():
                replacements[reader.outputs[0]] = _joined(
                    reader, elements(op(carried.initial)), stacked
                )
        # Everything new goes where the loop was, ahead of all the readers.
        return {node.outputs[0]: op(node.outputs[0])} | replacements


def _appended(carried: Carried, loop: Loop) -> ir.Value | None:
    """The tensor that each iteration adds, if nothing else is done with the list."""
    insert = producer(origin_of(carried.after), "SequenceInsert")
    if insert is None or named_input(insert, "position") or known_elements(carried.initial) is None:
        return None
    item, final = insert.inputs[1], carried.final
    if insert.inputs[0] is not carried.before or len(carried.before.uses()) != 1:
        return None
    if any(reader.op_type != "Identity" for reader in insert.outputs[0].consumers()):
        return None
    if final is not None and (
        final.is_graph_output() or any(n.op_type != "ConcatFromSequence" for n in final.consumers())
    ):
        return None
    sizes, steady = sizes_of(item), set(_outer_sizes(loop))
    is_steady = sizes is not None and all(isinstance(s, int) or s in steady for s in sizes)
    return item if is_steady else None


def _outer_sizes(loop: Loop) -> Iterator[Dimension]:
    """Dimensions of tensors from outside the loop, which no iteration can change."""
    inner = list(walk(loop.body))
    local = {*loop.body.inputs, *(value for node in inner for value in node.outputs)}
    for value in (v for node in (loop.node, *inner) for v in node.inputs if v not in local):
        if value is not None and not is_container(value):
            yield from filter(None, sizes_of(value) or ())


def _joined(reader: ir.Node, first: list[Expr], stacked: Expr) -> Expr:
    """What ConcatFromSequence makes of the `first` elements and the rows of `stacked`."""
    op, is_stack = stacked.op, attribute(reader, "new_axis")
    axis = attribute(reader, "axis") % (stacked.rank if is_stack else stacked.rank - 1)
    rows = stacked.transpose([*range(1, axis + 1), 0, *range(axis + 1, stacked.rank)])
    if is_stack:
        first = [item.unsqueeze(axis) for item in first]
    else:
        sizes = rows.sizes()
        rows = rows.reshape(*sizes[:axis], sizes[axis] * sizes[axis + 1], *sizes[axis + 2 :])
    return op.Concat(*first, rows, axis=axis) if first else rows
