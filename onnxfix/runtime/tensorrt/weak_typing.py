"""The precisions that a weakly typed build must be told of, because it ignores casts."""

import onnx_ir as ir

from onnxfix.graph import is_constant, schema, subgraphs, walk
from onnxfix.graph.analysis.quantized import QDQ, fused_nodes, is_quantized_product
from onnxfix.graph.names import Namer
from onnxfix.graph.walks import remembering

# The 8.x parsers may give these no layer of their name, and Polygraphy refuses unknown names.
_WITHOUT_LAYER = ("Cast", "ConstantOfShape", "Dropout", "Identity", "Range")
# Up to this many characters, naming the FP32 layers is readable, and leaves the builder most free.
_SHORT = 1000
# Half of what a command may have in cmd.
_LONG = 4000


def pins(model: ir.Model, wildcard: bool = True) -> dict[str, str]:
    """The FP32 layers by name; or, if that is longer, `*` for FP32 and the FP16 layers by name.

    The trtexec of 8.5 and 8.6 has no patterns: a lone `*` stands for every layer not named.
    """
    named = dict.fromkeys(_layers(model, ir.DataType.FLOAT), "fp32")
    if not wildcard or _length(named) <= _SHORT or any(map(subgraphs, model.graph)):
        return named
    inverse = {"*": "fp32"} | dict.fromkeys(_layers(model, ir.DataType.FLOAT16), "fp16")
    return min(named, inverse, key=_length)


def shorten_pins(model: ir.Model) -> None:
    """Rename the FP32 nodes if no wildcard makes their pins short. Old names go in doc strings."""
    is_quantised = any(node.op_type in QDQ for node in walk(model.graph))
    if _length(pins(model, wildcard=not is_quantised)) > _LONG:
        namer = Namer(node.name for node in walk(model.graph))
        for number, node in enumerate(_nodes(model, ir.DataType.FLOAT)):
            node.doc_string = "\n".join(filter(None, (node.name, node.doc_string)))
            node.name = namer.fresh(f"f{number}")


def _layers(model: ir.Model, dtype: ir.DataType) -> list[str]:
    """Named as the parser names them."""
    return [node.name or f"node_of_{node.outputs[0].name}" for node in _nodes(model, dtype)]


@remembering()
def _nodes(model: ir.Model, dtype: ir.DataType) -> list[ir.Node]:
    """A dequantising layer's precision is that of its input. A pin would split an INT8 kernel."""
    in_int8 = fused_nodes(walk(model.graph), is_quantized_product)
    return [
        node
        for node in walk(model.graph)
        if node.outputs[0].dtype == dtype and not is_constant(node.outputs[0])
        if node.op_type not in (*_WITHOUT_LAYER, "DequantizeLinear")
        if schema(node) and not subgraphs(node) and node not in in_int8
    ]


def _length(precisions: dict[str, str]) -> int:
    return sum(len(f"{name}:{precision},") for name, precision in precisions.items())
