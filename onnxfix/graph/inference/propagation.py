"""Carries symbolic shapes through nodes and subgraphs, in order, adding to what is known."""

import itertools
from collections.abc import Callable, Iterable, Sequence

import onnx
import onnx_ir as ir

from onnxfix.graph.analysis.constants import constant, forget_constant, is_constant, scalar, stored
from onnxfix.graph.analysis.contents import (
    MAX_ELEMENTS,
    contents,
    forget_contents,
    suppose_contents,
    track_contents,
)
from onnxfix.graph.dimensions import (
    Dimension,
    is_at_least,
    proved_shape,
    sizes_of,
    symbol,
    to_shape,
)
from onnxfix.graph.inference.result_sizes import has_size_rule, result_sizes
from onnxfix.graph.labels import operator
from onnxfix.graph.operators.loops import Loop, forget_trips
from onnxfix.graph.operators.microsoft import LIKE_INPUT, outputs_like_input
from onnxfix.graph.proto.serialize import Annotation
from onnxfix.graph.proto.weights import is_large
from onnxfix.graph.schemas import attribute, schema
from onnxfix.graph.scopes import all_values, subgraphs
from onnxfix.graph.values import dims

INFERENCE_ERRORS = (
    onnx.shape_inference.InferenceError,
    onnx.checker.ValidationError,
    RuntimeError,
    ValueError,
    IndexError,
)
# Each supposition that fails repeats the body, inner loops included.
_MAX_LOOP_DEPTH = 3


class Propagation:
    """ONNX's inference is asked again only about nodes whose inputs have become better known."""

    def __init__(self, names_unknowns: bool = False) -> None:
        self.fallback: Callable[[ir.Value], Annotation] | None = None
        """Where to turn for a value whose type or rank cannot be worked out."""
        self._loop_depth = 0
        self._main: ir.Graph | None = None
        self._improved: set[ir.Value | None] = set()
        self._found: dict[ir.Value | None, ir.Value] = {}
        self._numbers = itertools.count() if names_unknowns else None

    def graph(self, graph: ir.Graph) -> None:
        self._main = graph
        self._improved.clear()
        self._nodes(graph)

    def node(self, node: ir.Node, is_new: bool = False) -> None:
        match operator(node):
            case "Constant" if not is_new:
                return
            case "If":
                self._if(node)
            case "Loop":
                self._loop(Loop(node))
            case "Scan" if (node.version or 9) >= 9:
                self._scan(node)
            case name if name in LIKE_INPUT:
                for value, kind, shape in outputs_like_input(node):
                    self._learn(value, kind, shape)
            case _ if not all(map(_is_static, node.outputs)):
                self._plain(node, is_new)
        if self.fallback is not None:
            for value in node.outputs:
                if value.shape is None or value.type is None:
                    self._learn(value, *self.fallback(value))
        track_contents(node)

    def _nodes(self, graph: ir.Graph) -> None:
        for node in graph:
            self.node(node)

    def _plain(self, node: ir.Node, is_new: bool) -> None:
        result = node.outputs[0]
        sizes = result_sizes(node) if has_size_rule(node) else None
        if sizes is None or result.type is None:
            computed = (v for v in node.inputs if v is not None and stored(v) is None)
            # In a subgraph, ONNX's inference does not see the constants of the graphs around it.
            is_new = is_new or node.graph is not self._main
            if is_new or any(v in self._improved or _is_small_constant(v) for v in computed):
                for value, found in zip(node.outputs, _ask_onnx(node), strict=False):
                    self._learn(value, *found)
        if sizes is not None:
            self._learn_sizes(result, sizes)
        if operator(node) == "TopK":
            self._learn_sizes(node.outputs[-1], sizes_of(result))
        elif operator(node) == "NonZero":  # exporters repeat it for each use of a mask
            self._learn_sizes(result, sizes_of(self._found.setdefault(node.inputs[0], result)))

    def _if(self, node: ir.Node) -> None:
        branches = [attribute(node, "then_branch"), attribute(node, "else_branch")]
        for branch in branches:
            self._nodes(branch)
        if (truth := scalar(node.inputs[0])) is not None:
            branches = branches[:1] if truth else branches[1:]
        for value, *options in zip(node.outputs, *(b.outputs for b in branches), strict=False):
            self._learn(value, options[0].type, None)
            self._learn_sizes(value, _common([sizes_of(option) for option in options]))

    def _loop(self, loop: Loop) -> None:
        """Suppose that the carried shapes stay as they start, and drop what the body changes."""
        for value, dtype in zip(loop.body.inputs, ("INT64", "BOOL"), strict=False):
            self._learn(value, ir.TensorType(ir.DataType[dtype]), ir.Shape([]))
        tensors = [c for c in loop.carried if isinstance(_type(c.initial), ir.TensorType)]
        supposes = self._loop_depth < _MAX_LOOP_DEPTH
        supposed = [sizes_of(carried.initial) if supposes else None for carried in tensors]
        forget_trips(loop.node)
        saved = [(value, value.shape) for value in all_values(loop.body)]
        while True:
            suppose_contents(loop.body.inputs[0], self._fresh())
            for carried, sizes in zip(tensors, supposed, strict=True):
                self._learn(carried.before, _type(carried.initial), None)
                self._learn_sizes(carried.before, sizes)
            self._loop_depth += 1
            self._nodes(loop.body)
            self._loop_depth -= 1
            pairs = zip(supposed, tensors, strict=True)
            kept = [_common([sizes, sizes_of(carried.after)]) for sizes, carried in pairs]
            if kept == supposed:
                break
            supposed = kept
            for value, shape in saved:
                value.shape = shape
                forget_contents(value)
                forget_constant(value)
        for carried, sizes in zip(tensors, supposed, strict=True):
            if carried.final is not None:
                self._learn(carried.final, carried.before.type, None)
                self._learn_sizes(carried.final, sizes)
        for step, stacked in loop.scanned:
            self._stack(stacked, step, _trips(loop), 0)

    def _scan(self, node: ir.Node) -> None:
        body: ir.Graph = attribute(node, "body")
        states = len(node.inputs) - attribute(node, "num_scan_inputs")
        axes = attribute(node, "scan_input_axes") or [0] * len(node.inputs)
        length: Dimension = None
        for position, (outer, inner) in enumerate(zip(node.inputs, body.inputs, strict=False)):
            sizes = sizes_of(outer)
            if sizes and position >= states and -len(sizes) <= axes[position - states] < len(sizes):
                length = sizes.pop(axes[position - states])
            self._learn(inner, _type(outer), None)
            self._learn_sizes(inner, sizes)
        self._nodes(body)
        for inner, outer in zip(body.inputs[:states], node.outputs, strict=False):
            self._learn(outer, inner.type, inner.shape)
        axes = attribute(node, "scan_output_axes") or [0] * len(node.outputs)
        for inner, outer, axis in zip(
            body.outputs[states:], node.outputs[states:], axes, strict=False
        ):
            self._stack(outer, inner, length, axis)

    def _stack(self, stacked: ir.Value, step: ir.Value, length: Dimension, axis: int) -> None:
        self._learn(stacked, step.type, None)
        if (sizes := sizes_of(step)) is not None:
            sizes.insert(axis % (len(sizes) + 1), length)
            self._learn_sizes(stacked, sizes)

    def _fresh(self) -> Dimension:
        return None if self._numbers is None else symbol(f"{{{next(self._numbers)}}}")

    def _learn(self, value: ir.Value, kind: ir.TypeProtocol | None, shape: ir.Shape | None) -> None:
        if value.type is None and kind is not None:
            value.type = kind
            self._improved.add(value)
        if shape is not None:
            self._learn_sizes(value, sizes_of(ir.Value(shape=shape)))

    def _learn_sizes(self, value: ir.Value, sizes: Sequence[Dimension] | None) -> None:
        if sizes is None:
            return
        known = sizes_of(value)
        if known is not None and len(known) != len(sizes):
            return
        pairs = zip(known or [None] * len(sizes), sizes, strict=True)
        merged = [old if isinstance(old, int) or new is None else new for old, new in pairs]
        if self._numbers is not None:
            merged = [self._fresh() if size is None else size for size in merged]
        if merged != known:
            value.shape = to_shape(merged)
            self._improved.add(value)


def annotation(type_proto: onnx.TypeProto) -> Annotation:
    try:
        return (
            ir.serde.deserialize_type_proto_for_type(type_proto),
            ir.serde.deserialize_type_proto_for_shape(type_proto),
        )
    except ir.serde.SerdeError:
        return None, None


def _trips(loop: Loop) -> Dimension:
    if (count := loop.trips()) is not None or not loop.runs_to_limit:
        return count
    limit = contents(loop.limit)
    known = limit.item() if limit is not None and limit.size == 1 and loop.has_limit else None
    return known if is_at_least(known, 0) else None


def _common(shapes: Iterable[list[Dimension] | None]) -> list[Dimension] | None:
    first, *others = shapes
    if first is None or any(other is None or len(other) != len(first) for other in others):
        return None
    return [s if all(o and o[axis] == s for o in others) else None for axis, s in enumerate(first)]


def _type(value: ir.Value | None) -> ir.TypeProtocol | None:
    return None if value is None else value.type


def _is_static(value: ir.Value) -> bool:
    return value.type is not None and value.shape is not None and value.shape.is_static()


def _is_small_constant(value: ir.Value) -> bool:
    shape = dims(value)
    is_small = shape == () or (shape and len(shape) == 1 and (shape[0] or 0) <= MAX_ELEMENTS)
    return bool(is_small) and is_constant(value)


def _ask_onnx(node: ir.Node) -> list[Annotation]:
    definition = schema(node)
    inputs = [value for value in node.inputs if value is not None]
    if definition is None or subgraphs(node) or any(value.type is None for value in inputs):
        return []
    types = {value.name or "": _type_proto(value) for value in inputs}
    data = {value.name or "": proto for value in inputs if (proto := _data(value)) is not None}
    opsets = [onnx.helper.make_opsetid(node.domain, node.version or definition.since_version)]
    try:
        found = onnx.shape_inference.infer_node_outputs(
            definition, ir.serde.serialize_node(node), types, data, opset_imports=opsets
        )
    except INFERENCE_ERRORS:
        return []
    protos = (found.get(value.name or "") for value in node.outputs)
    return [(None, None) if proto is None else annotation(proto) for proto in protos]


def _type_proto(value: ir.Value) -> onnx.TypeProto:
    proved = ir.Value(name=value.name, type=value.type, shape=proved_shape(value))
    return ir.serde.serialize_value(proved).type


def _data(value: ir.Value) -> onnx.TensorProto | None:
    if (tensor := stored(value)) is not None:
        return None if is_large(tensor) else ir.serde.serialize_tensor(tensor)
    array = constant(value) if _is_small_constant(value) else None
    return None if array is None else onnx.numpy_helper.from_array(array)
