"""A node's attributes and inputs, by the standard's names and with its defaults."""

import functools
from typing import Any

import onnx
import onnx_ir as ir


@functools.cache
def find_schema(op_type: str, opset: int | None, domain: str = "") -> onnx.defs.OpSchema | None:
    """The standard's definition of an operator at an opset; the newest for None."""
    try:
        return onnx.defs.get_schema(op_type, opset or onnx.defs.onnx_opset_version(), domain)
    except (onnx.defs.SchemaError, TypeError):
        return None


def schema(node: ir.Node) -> onnx.defs.OpSchema | None:
    return find_schema(node.op_type, node.version, node.domain)


def attribute(node: ir.Node, name: str, default: Any = None) -> Any:
    """An attribute's value, else the standard's default for it, else `default`.

    Lists come back as lists and text as str.
    """
    if (attr := node.attributes.get(name)) is not None:
        return list(attr.value) if isinstance(attr.value, tuple) else attr.value
    standard = standard_default(node.op_type, node.version, node.domain, name)
    return default if standard is None else standard


def attributes(node: ir.Node) -> dict[str, Any]:
    """The attributes that are written on a node."""
    return {name: attribute(node, name) for name in node.attributes}


@functools.cache
def standard_default(op_type: str, opset: int | None, domain: str, name: str) -> Any:
    definition = find_schema(op_type, opset, domain)
    if definition is None or name not in definition.attributes:
        return None
    default = definition.attributes[name].default_value
    value = ir.serde.deserialize_attribute(default).value if default.name else None
    return list(value) if isinstance(value, tuple) else value


def named_input(node: ir.Node, name: str | int) -> ir.Value | None:
    """An input by the standard's name for it, or by position. None when it is omitted."""
    if isinstance(name, str):
        definition = schema(node)
        names = [formal.name for formal in definition.inputs] if definition else []
        if name not in names:
            return None
        name = names.index(name)
    return node.inputs[name] if name < len(node.inputs) else None


def opset_of(model: ir.Model) -> int:
    return model.opset_imports[""]
