"""What old parsers make of opsets that are newer than they are."""

import onnx_ir as ir

from onnxfix.graph import attribute, dims
from onnxfix.graph.opset.downgrade import newer_parts
from onnxfix.graph.traits import REDUCTIONS
from onnxfix.targets.limit import Limit

_OPSET = 17


def _uses_newer_part(node: ir.Node) -> bool:
    parts = newer_parts(node, _OPSET)
    if parts == ["num_outputs"] and (shape := dims(node.inputs[0])):
        length = shape[attribute(node, "axis")]
        return length is None or length % len(node.outputs) != 0
    return "axes" in parts or "num_outputs" in parts


LIMITS = (
    Limit(
        name="newer-opset",
        operators=("Pad", "Resize", "Split"),
        releases="8.5-8.6",
        reason="does not read the axes or num_outputs that opset 18 added",
        run_on="8.5",
        applies=_uses_newer_part,
        advice="Export the model with opset 17.",
    ),
    Limit(
        name="newer-reduction",
        operators=REDUCTIONS,
        releases="8.5-8.6",
        reason="does not read the axes input that opset 18 added, and reduces every axis",
        applies=_uses_newer_part,
        silent=True,
        at_end=True,
        advice="Export the model with opset 17.",
    ),
)
