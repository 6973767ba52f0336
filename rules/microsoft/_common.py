"""What the lowerings of onnxruntime's operators share."""

from onnxfix.graph import Builder
from onnxfix.rewrite import Declined, Lowering


class MicrosoftLowering(Lowering):
    # With the quantised ones, so that one sweep takes them all and learns the shapes as it goes.
    goes_first = True


def microsoft(*op_types: str) -> tuple[str, ...]:
    return tuple(f"com.microsoft.{op_type}" for op_type in op_types)


def with_header(graph: str) -> str:
    """An example that may use the com.microsoft domain."""
    return f'<ir_version: 8, opset_import: ["" : 17, "com.microsoft" : 1]>\n{graph.strip()}'


def decline_unknown_parts(op: Builder, inputs: int, *attributes: str) -> None:
    """These operators gain inputs and attributes without a new version."""
    node = op.node
    for position, value in enumerate(node.inputs[inputs:], inputs):
        if value is not None:
            raise Declined(f"input {position} of {node.op_type} has no rewrite")
    for name in node.attributes.keys() - set(attributes):
        if node.attributes[name].value not in (0, "NONE"):
            raise Declined(f"the {name} attribute of {node.op_type} has no rewrite")
