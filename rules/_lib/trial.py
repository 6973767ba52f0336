"""Asks the target about a changed node without changing the graph."""

from collections.abc import Sequence

import onnx_ir as ir

from onnxfix.graph.editing.edit import set_inputs
from onnxfix.targets import Target
from onnxfix.targets.limit import Limit, violations


def lifted_limits(
    node: ir.Node, target: Target, inputs: Sequence[ir.Value | None], outputs: int
) -> list[Limit]:
    """The limits that `node` breaks, and would not with these inputs and its first `outputs`."""
    results = [ir.Value(name=v.name, type=v.type, shape=v.shape) for v in node.outputs[:outputs]]
    settings = list(node.attributes.values())
    trial = ir.Node(node.domain, node.op_type, inputs, settings, outputs=results)
    trial.version = node.version
    try:
        remaining = violations(trial, target)
    finally:
        set_inputs(trial, [])
    return [limit for limit in violations(node, target) if limit not in remaining]
