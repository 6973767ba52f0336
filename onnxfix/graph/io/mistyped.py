"""Finds operands of two float types, and the Casts that FP16 converters leave behind."""

import onnx_ir as ir

from onnxfix.graph.inference.shapes import infer
from onnxfix.graph.labels import label, operator
from onnxfix.graph.proto.serialize import DECLARED
from onnxfix.graph.schemas import attribute, schema
from onnxfix.graph.scopes import all_values, walk
from onnxfix.graph.values import HALVES

_FLOAT = ir.DataType.FLOAT


def mixes_floats(node: ir.Node) -> bool:
    """Whether operands that must have one type are partly FP32 and partly 16-bit."""
    types = [None if value is None else value.dtype for value in node.inputs]
    if _FLOAT not in types or not any(dtype in HALVES for dtype in types):
        return False
    return any(len({value.dtype for value in group.values()}) > 1 for group in of_one_type(node))


def of_one_type(node: ir.Node) -> list[dict[int, ir.Value]]:
    """The groups of operands that must have one type, by position. Untyped ones are left out."""
    if (definition := schema(node)) is None or not definition.inputs:
        return []
    groups: dict[str, dict[int, ir.Value]] = {}
    for position, value in enumerate(node.inputs):
        formal = definition.inputs[min(position, len(definition.inputs) - 1)]
        if value is not None and value.dtype and formal.is_homogeneous:
            groups.setdefault(formal.type_str, {})[position] = value
    return list(groups.values())


def retype_casts(model: ir.Model) -> list[str]:
    """Make Casts to FP32 give the 16-bit type that is declared for their results.

    Only if the model is inconsistent as it stands. Returns their names.
    """
    casts = [node for node in walk(model.graph) if _declared_narrow(node)]
    if not casts:
        return []
    declared = {v: v.meta[DECLARED] for v in all_values(model.graph) if DECLARED in v.meta}
    infer(model)
    for value, annotation in declared.items():  # inference drops those that it contradicts
        value.meta[DECLARED] = annotation
    outputs = (v for v in model.graph.outputs if v in declared and declared[v][0] is not None)
    consistent = all(value.type == declared[value][0] for value in outputs)
    if consistent and not any(map(mixes_floats, walk(model.graph))):
        return []
    for node in casts:
        node.attributes["to"] = ir.AttrInt64("to", declared[node.outputs[0]][0].dtype)
    return list(map(label, casts))


def _declared_narrow(node: ir.Node) -> bool:
    if operator(node) != "Cast" or attribute(node, "to") != _FLOAT:
        return False
    return node.outputs[0].dtype in HALVES
