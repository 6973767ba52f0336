"""The bodies with which the ONNX standard defines some of its operators."""

import onnx
import onnx_ir as ir

from onnxfix.errors import Declined
from onnxfix.graph.editing.builder import Builder
from onnxfix.graph.editing.copying import Copier
from onnxfix.graph.editing.expression import Expr
from onnxfix.graph.schemas import schema
from onnxfix.graph.scopes import walk
from onnxfix.graph.values import is_used


def has_function_body(node: ir.Node) -> bool:
    definition = schema(node)
    return definition is not None and bool(_body_opsets(definition))


def expand_function(node: ir.Node, op: Builder) -> list[Expr | None]:
    """The outputs of `node`, computed by the standard's body for it."""
    body = _function_body(node, op.opset)
    inputs = [None if value is None else op(value) for value in node.inputs]
    copier = Copier(op)
    copier.nodes(body, (inputs + [None] * len(body.inputs))[: len(body.inputs)])
    return [
        copier.bound.get(formal) if is_used(actual) else None
        for formal, actual in zip(body.outputs, node.outputs, strict=False)
    ]


def _body_opsets(definition: onnx.defs.OpSchema) -> list[int]:
    plain = definition.function_opset_versions  # type: ignore[attr-defined]
    return sorted(plain + definition.context_dependent_function_opset_versions)  # type: ignore[attr-defined]


def _function_body(node: ir.Node, opset: int) -> ir.Graph:
    """The body that is written for the nearest opset, with the node's attributes filled in."""
    definition = schema(node)
    assert definition is not None
    written_for = _body_opsets(definition)
    version = max((known for known in written_for if known <= opset), default=written_for[0])
    call = ir.serde.serialize_node(node)
    function = onnx.FunctionProto.FromString(_serialized_body(definition, version, node, call))
    if not function.node:
        raise Declined("the standard has no definition for this use of it")
    settings = {name: formal.default_value for name, formal in definition.attributes.items()}
    _bind_attributes(function, settings | {given.name: given for given in call.attribute})
    made = {name for inner in function.node for name in inner.output}
    graph = onnx.GraphProto(
        node=function.node,
        input=[onnx.ValueInfoProto(name=name) for name in function.input],
    )
    body = ir.serde.deserialize_graph(graph)
    by_name = {value.name: value for inner in body for value in inner.outputs}
    body.outputs.extend(by_name[n] if n in made else ir.Value(name=n) for n in function.output)
    for inner in walk(body):
        inner.version = version
    return body


def _serialized_body(
    definition: onnx.defs.OpSchema, version: int, node: ir.Node, call: onnx.NodeProto
) -> bytes:
    if version in definition.function_opset_versions:  # type: ignore[attr-defined]
        return definition.get_function_with_opset_version(version)  # type: ignore[attr-defined]
    if any(value is not None and value.type is None for value in node.inputs):
        raise Declined("the type of one of its inputs is unknown")
    types = [
        b"" if value is None else ir.serde.serialize_value(value).type.SerializeToString()
        for value in node.inputs
    ]
    try:
        return definition.get_context_dependent_function_with_opset_version(  # type: ignore[attr-defined]
            version, call.SerializeToString(), types
        )
    except (RuntimeError, ValueError, IndexError):
        return b""


def _bind_attributes(
    body: onnx.FunctionProto | onnx.GraphProto, settings: dict[str, onnx.AttributeProto]
) -> None:
    for node in body.node:
        for attr in list(node.attribute):
            if attr.HasField("g"):
                _bind_attributes(attr.g, settings)
            elif attr.ref_attr_name:
                name, given = attr.name, settings.get(attr.ref_attr_name)
                if given is None or not given.type:
                    node.attribute.remove(attr)
                else:
                    attr.CopyFrom(given)
                    attr.name = name
