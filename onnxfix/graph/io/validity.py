"""What ONNX's own checker and type inference have against a model."""

import onnx
import onnx_ir as ir

from onnxfix.errors import first_line
from onnxfix.graph.operators.windows import spell_out_ceil_mode
from onnxfix.graph.proto.sanitize import subgraph_protos
from onnxfix.graph.proto.serialize import skeleton
from onnxfix.graph.schemas import find_schema, opset_of

_UNCHECKED_DOMAIN = "onnxfix.unchecked"
_OBJECTIONS = (onnx.checker.ValidationError, onnx.shape_inference.InferenceError, ValueError)


def invalidity(model: ir.Model, lenient: bool = False) -> str | None:
    """The first objection, types and shapes included.

    `lenient` leaves out operators that ONNX lacks, and the formalities that runtimes overlook.
    """
    proto = skeleton(model)
    if lenient:
        _exempt_unknown_operators(proto.graph, opset_of(model))
        proto.opset_import.add(domain=_UNCHECKED_DOMAIN, version=1)
        proto.ir_version = onnx.IR_VERSION
        spell_out_ceil_mode(proto.graph)
    try:
        onnx.checker.check_model(_with_formalities(proto) if lenient else proto)
        onnx.shape_inference.infer_shapes(proto, check_type=True, strict_mode=True)
    except _OBJECTIONS as error:
        return first_line(error)
    return None


def _exempt_unknown_operators(graph: onnx.GraphProto, opset: int) -> None:
    graph.name = graph.name or "graph"
    for node in graph.node:
        definition = None if node.domain else find_schema(node.op_type, opset)
        if not node.domain and (definition is None or definition.deprecated):
            node.domain = _UNCHECKED_DOMAIN
        for subgraph in subgraph_protos(node):
            _exempt_unknown_operators(subgraph, opset)


def _with_formalities(proto: onnx.ModelProto) -> onnx.ModelProto:
    """The checker wants a type and a shape for each input and output, and reads neither."""
    formal = onnx.ModelProto()
    formal.CopyFrom(proto)
    for value in (*formal.graph.input, *formal.graph.output):
        value.type.CopyFrom(onnx.helper.make_tensor_type_proto(onnx.TensorProto.FLOAT, []))
    return formal
