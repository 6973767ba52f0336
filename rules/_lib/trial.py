"""Asks the target about a changed node without changing the graph."""

from collections.abc import Sequence

import onnx_ir as ir

from onnxfix.graph.editing.edit import set_inputs
from onnxfix.targets import Target
from onnxfix.targets.limit import Limit, violations


def lifted_limits(
    node: ir.Node, target: Target, inputs: Sequence[ir.Value | None], outputs: int
) -> list[Limit]:
    """The limits that `node` breaks, and would not with these inputs and its first `outputs`.

    A copy has no readers, so a limit that an unchanged copy escapes is not counted.
    """
    broken = violations(node, target)
    unchanged = _violations_of_copy(node, target, node.inputs, len(node.outputs))
    remaining = _violations_of_copy(node, target, inputs, outputs)
    return [limit for limit in broken if limit in unchanged and limit not in remaining]


def _violations_of_copy(
    node: ir.Node, target: Target, inputs: Sequence[ir.Value | None], outputs: int
) -> list[Limit]:
    results = [ir.Value(name=v.name, type=v.type, shape=v.shape) for v in node.outputs[:outputs]]
    settings = list(node.attributes.values())
    trial = ir.Node(node.domain, node.op_type, inputs, settings, outputs=results)
    trial.version = node.version
    try:
        return violations(trial, target)
    finally:
        set_inputs(trial, [])
