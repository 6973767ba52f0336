"""Loading, inspecting, building and saving ONNX graphs. Knows nothing of TensorRT."""

from onnxfix.graph.analysis.constants import constant, is_constant, parameter, scalar
from onnxfix.graph.analysis.match import Const, Op, match
from onnxfix.graph.editing.builder import Builder
from onnxfix.graph.editing.expression import Expr
from onnxfix.graph.labels import label, operator, origin
from onnxfix.graph.schemas import attribute, attributes, named_input, opset_of, schema
from onnxfix.graph.scopes import all_values, subgraphs, walk
from onnxfix.graph.values import HALVES, dims, is_used, producer, rank_of, runtime_inputs

__all__ = [
    "HALVES",
    "Builder",
    "Const",
    "Expr",
    "Op",
    "all_values",
    "attribute",
    "attributes",
    "constant",
    "dims",
    "is_constant",
    "is_used",
    "label",
    "match",
    "named_input",
    "operator",
    "opset_of",
    "origin",
    "parameter",
    "producer",
    "rank_of",
    "runtime_inputs",
    "scalar",
    "schema",
    "subgraphs",
    "walk",
]
