"""What to do about the tensors that the simulation found ruined."""

from collections.abc import Mapping, Sequence

import onnx_ir as ir

from onnxfix.graph.walks import reach
from onnxfix.precision.operators import COPIES, data_inputs
from onnxfix.precision.plan import Plan
from onnxfix.verification.audit import Harm, RuinedTensor


def nodes_to_mend(
    ruined: Sequence[RuinedTensor], origins: Mapping[str, ir.Node], plan: Plan
) -> dict[ir.Node, str]:
    """The nodes at which damage starts, and why. What reads a ruined tensor may be innocent."""
    damage = {origins[item.tensor]: item for item in ruined if item.tensor in origins}
    reasons: dict[ir.Node, str] = {}
    for node, item in damage.items():
        cancels = item is ruined[0] and node.op_type in ("Add", "Sub")
        if item.harm == Harm.LOST_DIGITS and not cancels:
            continue  # the cause lies upstream, where the search for regions finds it
        if any(source in damage for source in reach(_sources(node), _sources_of_copy)):
            continue
        operands = () if item.harm == Harm.OVERFLOW else _sources(node)
        nodes = (*(source for source in operands if source in plan.narrow), node)
        reasons |= dict.fromkeys(nodes, f"{item.tensor!r} {item.harm} ({item.evidence})")
    return reasons


def _sources(node: ir.Node) -> list[ir.Node]:
    return list(filter(None, (value.producer() for value in data_inputs(node).values())))


def _sources_of_copy(node: ir.Node) -> list[ir.Node]:
    return _sources(node) if node.op_type in COPIES or node.op_type == "Relu" else []
