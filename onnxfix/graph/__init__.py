"""Loading, inspecting, building and saving ONNX graphs. Knows nothing of TensorRT."""

from onnxfix.graph.analysis.constants import Array, constant, is_constant, parameter, scalar, stored
from onnxfix.graph.analysis.match import Const, Op, match
from onnxfix.graph.editing.builder import Builder
from onnxfix.graph.editing.expression import Expr
from onnxfix.graph.labels import label, location_of, operator, origin
from onnxfix.graph.schemas import attribute, attributes, named_input, opset_of, schema
from onnxfix.graph.scopes import all_graphs, all_values, subgraphs, walk, with_inner
from onnxfix.graph.values import (
    HALVES,
    dims,
    is_model_input,
    is_used,
    producer,
    rank_of,
    runtime_inputs,
)
