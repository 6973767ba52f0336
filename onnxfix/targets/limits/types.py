"""Element types and ranks, on any operator."""

from collections.abc import Callable, Collection

import onnx_ir as ir

from onnxfix.graph import dims, is_constant, producer, schema, stored
from onnxfix.graph.io.mistyped import mixes_floats
from onnxfix.targets.element_types import (
    ABSENT,
    FLOATS,
    INTEGERS,
    MAX_RANK,
    PACKED,
    REFUSED_OPERANDS,
    T,
)
from onnxfix.targets.limit import ANY_OPERATOR, BUILDS, Limit
from onnxfix.targets.releases import OLD_RTX

_BUILDS = "builds with TensorRT-RTX 1.4 and 1.7"
_DOCS = "onnx-tensorrt docs/operators.md (8.5, 10.1, 10.15)"
_CAST_FIRST = "Cast to float32 or int32 earlier in the source model."
# Quantisation has limits of its own, and a constant is judged where it is read.
_EXEMPT = frozenset({"Constant", "DequantizeLinear", "QuantizeLinear"})
_CASTS = ("Cast", "CastLike")


def _tensors(node: ir.Node, types: Collection[ir.DataType]) -> list[ir.Value]:
    values = (*node.inputs, *node.outputs)
    found = [value for value in values if value is not None and value.dtype in types]
    return found if found and node.op_type not in _EXEMPT and schema(node) else []


def _is_binding(value: ir.Value, node: ir.Node) -> bool:
    """Whether `value` is an input or output of the model, as seen from the main graph."""
    graph = node.graph
    # Only a main graph has opset imports.
    in_main_graph = isinstance(graph, ir.Graph) and bool(graph.opset_imports)
    bound = value.is_graph_input() or value.is_graph_output()
    return in_main_graph and bound and value.const_value is None


def _converts_binding(node: ir.Node, others: Collection[ir.DataType]) -> bool:
    """A Cast between one of `others` and an input or output of the model."""
    if node.op_type != "Cast" or (source := node.inputs[0]) is None:
        return False
    result = node.outputs[0]
    return (result.dtype in others and _is_binding(source, node)) or (
        source.dtype in others and _is_binding(result, node)
    )


def _has_absent_type(node: ir.Node) -> bool:
    # The binding itself is reported with the model's interface.
    return bool(_tensors(node, ABSENT)) and not _converts_binding(node, FLOATS | INTEGERS)


def _has_uint8_on_classic(node: ir.Node) -> bool:
    return bool(_tensors(node, {T.UINT8})) and not _converts_binding(node, (T.FLOAT, T.FLOAT16))


def _has_uint8_on_rtx(node: ir.Node) -> bool:
    tensors = _tensors(node, {T.UINT8})
    if not tensors or (node.op_type == "Gather" and _is_widened_weight(node.outputs[0])):
        return False
    if node.op_type in _CASTS:
        return not all(_is_binding(value, node) or _is_widened_weight(value) for value in tensors)
    same_rank = len({len(dims(value) or ()) for value in tensors}) == 1
    harmless = node.op_type in ("Identity", "Shape", "Size") or (
        node.op_type == "Equal" and same_rank
    )
    return not (harmless and all(_is_binding(value, node) for value in tensors))


def _is_widened_weight(value: ir.Value) -> bool:
    """The parser reads UINT8 weights as INT32, which is right until something has to wrap."""
    lookup = producer(value, "Gather")
    table = lookup.inputs[0] if lookup else value
    readers = [use.node for use in value.uses()]
    only_cast = all(n.op_type in _CASTS and n.outputs[0].dtype != T.UINT8 for n in readers)
    return bool(table and stored(table)) and only_cast and not value.is_graph_output()


def _has_int8_inside(node: ir.Node) -> bool:
    return not all(_is_binding(value, node) for value in _tensors(node, {T.INT8}))


def _has_int8_without_kernel(node: ir.Node) -> bool:
    tensors = _tensors(node, {T.INT8})
    if not tensors or node.op_type in ("Shape", "Size"):
        return False
    if node.op_type == "Clip":
        return is_constant(node.inputs[0]) or not all(v and stored(v) for v in node.inputs[1:])
    return node.op_type in ("ConstantOfShape", "Einsum", "Mod") or any(map(stored, tensors))


def _has_high_rank(node: ir.Node) -> bool:
    shapes = (value.shape for value in (*node.inputs, *node.outputs) if value is not None)
    return any(shape is not None and len(shape) > MAX_RANK for shape in shapes)


def _type_limit(
    releases: str, reason: str, source: str, applies: Callable[[ir.Node], object], run_on: str = ""
) -> Limit:
    return Limit(
        name="element-type",
        operators=(ANY_OPERATOR,),
        releases=releases,
        reason=reason,
        source=source,
        run_on=run_on,
        applies=applies,
        advice=_CAST_FIRST,
    )


def _operand_limit(
    releases: str, types: Collection[ir.DataType], operator: str, run_on: str
) -> Limit:
    return Limit(
        name="operand-type",
        operators=(operator,),
        releases=releases,
        reason=f"has no {operator} for {' or '.join(sorted(dtype.name for dtype in types))}",
        source=f"{_DOCS}, and its type checks",
        run_on=run_on,
        applies=lambda node: node.inputs[0] is not None and node.inputs[0].dtype in types,
        advice="Cast to float32 before it in the source model.",
    )


_ONLY_BINDINGS = "takes UINT8 only as an input or output, next to a Cast"
_ONLY_QUANTISED = "takes INT8 only between QuantizeLinear and DequantizeLinear"

LIMITS = (
    _type_limit(
        "all",
        "has no INT16, UINT16, UINT32 or UINT64",
        _BUILDS,
        _has_absent_type,
        run_on="8.5, rtx-1.4, rtx-1.7",
    ),
    _type_limit(
        "all",
        "takes FP8 and smaller types only between QuantizeLinear and DequantizeLinear",
        _BUILDS,
        lambda node: _tensors(node, PACKED),
        run_on="rtx-1.4, rtx-1.7",
    ),
    _type_limit("rtx", _ONLY_BINDINGS, _BUILDS, _has_uint8_on_rtx, run_on="rtx-1.4, rtx-1.7"),
    _type_limit(
        "8.5+",
        f"{_ONLY_BINDINGS} to or from float",
        f"{_DOCS}, and the Cast importer of 8.5",
        _has_uint8_on_classic,
        run_on="8.5",
    ),
    _type_limit(
        "8.5+", _ONLY_QUANTISED, _DOCS, lambda node: _tensors(node, {T.INT8}), run_on="8.5"
    ),
    _type_limit(
        "rtx",
        "has no INT8 constants, Mod, Einsum or Clip",
        _BUILDS,
        _has_int8_without_kernel,
        run_on="rtx-1.4, rtx-1.7",
    ),
    _type_limit(
        OLD_RTX, f"before 1.7 {_ONLY_QUANTISED}", _BUILDS, _has_int8_inside, run_on="rtx-1.4"
    ),
    Limit(
        name="bfloat16",
        operators=(ANY_OPERATOR,),
        releases="8.5-8.6",
        reason="has no BFLOAT16",
        source="onnx-tensorrt docs/Changelog.md (9.0)",
        applies=lambda node: _tensors(node, {T.BFLOAT16}),
        advice="Export the model in float32 or float16.",
    ),
    *(
        _operand_limit(releases, types, operator, run_on)
        for releases, types, operators, run_on in REFUSED_OPERANDS
        for operator in operators.split()
    ),
    Limit(
        name="mixed-floats",
        operators=(ANY_OPERATOR,),
        reason="needs its operands in one type, as ONNX does, and they mix FP32 with 16 bits",
        source=BUILDS,
        run_on="rtx-1.4, rtx-1.7",
        applies=mixes_floats,
        advice="Convert the FP32 model with `apply --precision fp16`.",
    ),
    Limit(
        name="high-rank",
        operators=(ANY_OPERATOR,),
        reason=f"has no tensors of rank above {MAX_RANK}",
        source=f"{_BUILDS}; Dims::MAX_DIMS",
        run_on="8.5, rtx-1.4, rtx-1.7",
        applies=_has_high_rank,
        advice="Merge axes in the source model.",
    ),
)
