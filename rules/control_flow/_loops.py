"""Builds a changed copy of a Loop."""

from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from onnxfix.graph import Builder, Expr, dims, is_used, named_input, scalar, walk
from onnxfix.graph.editing.copying import Copier, fresh_input
from onnxfix.graph.operators.loops import Loop
from onnxfix.graph.traits import RANDOM


@dataclass
class Copy:
    results: dict[ir.Value, Expr]
    """The new value for each output of the original that the copy has."""
    count: Expr | None


def copy_loop(
    op: Builder, loop: Loop, trips: Expr | None = None, counts: bool = False, scans: bool = True
) -> Copy:
    """The same loop with an initial condition, and without its unused scan outputs.

    With `trips` it runs exactly that often. With `counts` it carries its own iteration number.
    """
    scanned = [(step, stacked) for step, stacked in loop.scanned if scans and is_used(stacked)]
    true = op.constant(np.True_)
    inputs = [fresh_input(value) for value in loop.body.inputs]
    initial = [op(carried.initial) for carried in loop.carried]
    if counts:
        inputs.append(ir.Value(name="count", type=inputs[0].type, shape=ir.Shape([])))
        initial.append(op.constant(0, ir.DataType.INT64))

    def body(iteration: Expr, go: Expr, *state: Expr) -> list[Expr]:
        copier = Copier(op)
        number = state[-1] if counts else iteration
        # Some exporters declare the iteration number as a vector of one.
        shaped = number.reshape(1) if counts and dims(iteration.value) else number
        copier.nodes(loop.body, [shaped, go, *state[: len(loop.carried)]])
        return [
            copier.required(loop.body.outputs[0]) if trips is None else go,
            *(copier.required(carried.after) for carried in loop.carried),
            *([number + 1] if counts else []),
            *(copier.required(step) for step, _ in scanned),
        ]

    limit = loop.limit if trips is None else trips
    condition = loop.condition if trips is None and loop.condition is not None else true
    results = op.call(
        "Loop",
        limit,
        condition,
        *initial,
        body=op.subgraph(inputs, body),
        outputs=len(initial) + len(scanned),
    )
    count = results.pop(len(loop.carried)) if counts else None
    originals = [*(carried.final for carried in loop.carried), *(old for _, old in scanned)]
    pairs = zip(originals, results, strict=True)
    return Copy({old: new for old, new in pairs if old is not None and old.name}, count)


def random_nodes(loop: Loop) -> list[ir.Node]:
    """The nodes of the body that draw other numbers in each iteration."""
    return [node for node in walk(loop.body) if node.op_type in RANDOM or _trains(node)]


def _trains(node: ir.Node) -> bool:
    mode = named_input(node, "training_mode") if node.op_type == "Dropout" else None
    return mode is not None and scalar(mode) is not False
