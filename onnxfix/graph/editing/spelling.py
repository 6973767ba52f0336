"""How a call of an operator is spelled at an opset: its inputs, their types, its attributes."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from onnxfix.graph.analysis.constants import constant
from onnxfix.graph.schemas import find_schema, standard_default
from onnxfix.graph.values import HALVES

UNROUNDED = "unrounded"
_Option = onnx.defs.OpSchema.FormalParameterOption

# Calls mean what the newest opset says. Before these opsets the same spelling meant something else.
_SAME_MEANING_SINCE = {
    **dict.fromkeys(("Softmax", "LogSoftmax", "Hardmax"), 13),
    **dict.fromkeys(("Min", "Max", "Sum", "Mean"), 8),
    "Resize": 11,
    "RoiAlign": 16,
    "GroupNormalization": 21,
}
# Opset 11 brought negative axes and indices.
_INDEXING = ("axis", "axes", "indices", "starts")


@dataclass
class Spelling:
    inputs: list[ir.Value | ir.TensorProtocol | None]
    """A tensor here is a constant that the caller still has to add to the graph."""
    attributes: list[ir.Attr]
    min_outputs: int


def spell(
    op_type: str,
    opset: int,
    args: Sequence[Any],
    keywords: Mapping[str, Any],
    same_meaning: bool = True,
) -> Spelling | None:
    """The inputs and attributes for a call, or None when this opset cannot express it.

    Positional arguments follow the newest opset. Any of them may be given by name instead, as an
    `ir.Value` or as Python data. Without `same_meaning`, the call means what `opset` says.
    """
    definition, newest = find_schema(op_type, opset), find_schema(op_type, None)
    if newest is None:
        raise AttributeError(f"{op_type} is not an ONNX operator")
    if definition is None or (same_meaning and opset < _same_meaning_since(newest, keywords)):
        return None
    formals = list(definition.inputs)
    named = {name: value for name, value in keywords.items() if value is not None}
    inputs = list(args)
    if not formals or formals[-1].option != _Option.Variadic:
        moved = zip(newest.inputs[len(formals) :], args[len(formals) :], strict=False)
        named |= {formal.name: value for formal, value in moved if value is not None}
        inputs = [*args[: len(formals)], *[None] * (len(formals) - len(args))]
        for position, formal in enumerate(formals):
            inputs[position] = named.pop(formal.name, inputs[position])
    while inputs and inputs[-1] is None:
        inputs.pop()
    formals += formals[-1:] * (len(inputs) - len(formals))
    required = (formal.option == _Option.Single for formal in formals)
    if len(inputs) < definition.min_input or any(
        needed and value is None for needed, value in zip(required, inputs, strict=False)
    ):
        return None
    typed = _typed_inputs(definition, formals, inputs)
    attributes = _attributes(definition, newest, named)
    if typed is None or attributes is None:
        return None
    return Spelling(typed, attributes, max(definition.min_output, 1))


def _same_meaning_since(newest: onnx.defs.OpSchema, keywords: Mapping[str, Any]) -> int:
    axes = keywords.get("axes", [keywords.get("axis")])
    counts_from_start = isinstance(axes, list) and all(type(a) is int and a >= 0 for a in axes)
    if counts_from_start and (newest.name == "Concat" or newest.name.startswith("Reduce")):
        return 1
    names = (*newest.attributes, *(formal.name for formal in newest.inputs))
    return _SAME_MEANING_SINCE.get(newest.name, 11 if set(names) & set(_INDEXING) else 1)


def literal(data: Any, dtype: ir.DataType) -> ir.TensorProtocol:
    """Python data as a tensor. What a 16-bit float rounds stays in its metadata, as UNROUNDED."""
    tensor = ir.Tensor(np.array(data).astype(dtype.numpy()))
    if dtype in HALVES:
        wide, rounded = np.array(data, np.float32), tensor.numpy().astype(np.float32)
        if np.isfinite(rounded).all() and (wide != rounded).any():
            tensor.meta[UNROUNDED] = wide
    return tensor


def _type_string(dtype: ir.DataType) -> str:
    return f"tensor({dtype.name.lower()})"


def _typed_inputs(
    definition: onnx.defs.OpSchema, formals: list[Any], inputs: list[Any]
) -> list[ir.Value | ir.TensorProtocol | None] | None:
    bound = {
        formal.type_str: value.dtype
        for formal, value in zip(formals, inputs, strict=False)
        if isinstance(value, ir.Value) and isinstance(value.type, ir.TensorType)
    }
    typed: list[ir.Value | ir.TensorProtocol | None] = []
    for formal, value in zip(formals, inputs, strict=False):
        if value is not None and not isinstance(value, ir.Value):
            dtype = bound.get(formal.type_str) or _literal_type(definition, formal, value, inputs)
            with np.errstate(over="ignore"):
                value = literal(value, dtype)
        is_tensor = not isinstance(value, ir.Value) or isinstance(value.type, ir.TensorType)
        if value is not None and is_tensor and _type_string(value.dtype) not in formal.types:
            return None
        typed.append(value)
    return typed


def _literal_type(
    definition: onnx.defs.OpSchema, formal: Any, literal: Any, inputs: list[Any]
) -> ir.DataType:
    """The type for Python data that no tensor argument constrains."""
    candidates = [ir.DataType.INT64, ir.DataType.FLOAT, ir.DataType.INT32, ir.DataType.BOOL]
    array = np.asarray(literal)
    if definition.name == "Pow" and isinstance(inputs[0], ir.Value) and inputs[0].dtype:
        candidates.insert(0, inputs[0].dtype)  # TensorRT wants one type for both
    elif isinstance(literal, np.ndarray | np.generic) or array.dtype.kind == "b":
        is_double = array.dtype == np.float64  # numpy's default, and never what TensorRT runs
        candidates.insert(
            0, ir.DataType.FLOAT if is_double else ir.DataType.from_numpy(array.dtype)
        )
    elif array.dtype.kind == "f" and array.size:
        candidates.insert(0, ir.DataType.FLOAT)
    return next((t for t in candidates if _type_string(t) in formal.types), candidates[0])


def _attributes(
    definition: onnx.defs.OpSchema, newest: onnx.defs.OpSchema, named: dict[str, Any]
) -> list[ir.Attr] | None:
    attributes = []
    formals = definition.attributes
    for name, value in named.items():
        if isinstance(value, ir.Value):
            if (array := constant(value)) is None:
                return None
            value = array
        if name in formals:
            kind = ir.AttributeType(int(formals[name].type))  # type: ignore[call-overload]
            attributes.append(_attribute(name, kind, value))
        elif name not in newest.attributes and name not in (f.name for f in newest.inputs):
            raise TypeError(f"{newest.name} has no input or attribute {name!r}")
        elif np.any(value != standard_default(newest.name, None, "", name)):
            return None
    return attributes


def _attribute(name: str, kind: ir.AttributeType, value: Any) -> ir.Attr:
    match kind:
        case ir.AttributeType.INT:
            return ir.AttrInt64(name, int(np.asarray(value).item()))
        case ir.AttributeType.FLOAT:
            return ir.AttrFloat32(name, float(np.float32(np.asarray(value).item())))
        case ir.AttributeType.INTS:
            return ir.AttrInt64s(name, [int(item) for item in value])
        case ir.AttributeType.FLOATS:
            return ir.AttrFloat32s(name, [float(item) for item in value])
        case ir.AttributeType.TENSOR if isinstance(value, np.ndarray):
            return ir.AttrTensor(name, ir.Tensor(value))
    return ir.convenience.convert_attribute(name, value, kind)
