"""Turns a model into protobuf, with or without its large weights."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import onnx
import onnx_ir as ir

from onnxfix.graph.proto.weights import is_large, replace_tensors
from onnxfix.graph.schemas import schema
from onnxfix.graph.scopes import all_values

Annotation = tuple[ir.TypeProtocol | None, ir.Shape | None]
Placer = Callable[[ir.TensorProtocol], ir.TensorProtocol]

# The key in `Value.meta` for the type and shape that the file declared. `Value.type` and
# `Value.shape` hold what inference found, which is trusted more but is not written back.
DECLARED = "declared"
# For an input of a subgraph, a shape with the rank that it had before inference.
DECLARED_RANK = "declared rank"


def reference(tensor: ir.TensorProtocol, location: str, offset: int) -> ir.ExternalTensor:
    """A tensor that serialises as a pointer to external data."""
    return ir.ExternalTensor(
        location,
        offset,
        tensor.nbytes,
        tensor.dtype,
        shape=ir.Shape(tensor.shape.numpy()),
        name=tensor.name or "",
        doc_string=tensor.doc_string,
        metadata_props=dict(tensor.metadata_props),
    )


def as_written(value: ir.Value) -> Annotation:
    """What a saved file says of a value: what the original said, as far as that still holds."""
    if value.is_graph_input():
        return value.type, value.meta.get(DECLARED_RANK) if value.shape is None else value.shape
    declared_type, declared_shape = value.meta.get(DECLARED, (None, None))
    node = value.producer()
    needed = value.is_graph_output() or (node is not None and schema(node) is None)
    if not needed and DECLARED not in value.meta:
        return None, None
    return value.type or declared_type, value.shape if declared_shape is None else declared_shape


def serialize(
    model: ir.Model, place: Placer, annotate: Callable[[ir.Value], Annotation] = as_written
) -> onnx.ModelProto:
    """The model as protobuf, with each large tensor replaced by what `place` returns for it."""
    with _placed(model, place), _annotated(model, annotate):
        return ir.serde.serialize_model(model)


def skeleton(
    model: ir.Model, annotate: Callable[[ir.Value], Annotation] = as_written
) -> onnx.ModelProto:
    """The model without large weights, which is enough for the checker and shape inference."""
    # The checker does not look on disk for a location that starts with '#'.
    return serialize(model, lambda tensor: reference(tensor, "#weights", 0), annotate)


def to_proto(model: ir.Model) -> onnx.ModelProto:
    """The whole model in memory."""
    return serialize(model, inline)


def inline(tensor: ir.TensorProtocol) -> ir.TensorProtocol:
    if not isinstance(tensor, ir.ExternalTensor):
        return tensor
    proto = onnx.TensorProto(
        name=tensor.name,
        data_type=tensor.dtype,
        dims=tensor.shape.numpy(),
        raw_data=tensor.tobytes(),
        doc_string=tensor.doc_string,
    )
    loaded = ir.serde.deserialize_tensor(proto)
    loaded.metadata_props.update(tensor.metadata_props)
    return loaded


@contextmanager
def _placed(model: ir.Model, place: Placer) -> Iterator[None]:
    originals: dict[int, ir.TensorProtocol] = {}

    def substitute(tensor: ir.TensorProtocol) -> ir.TensorProtocol:
        if not is_large(tensor):
            return tensor
        placed = place(tensor)
        originals[id(placed)] = tensor
        return placed

    try:
        replace_tensors(model, substitute)
        yield
    finally:
        replace_tensors(model, lambda tensor: originals.get(id(tensor), tensor))


@contextmanager
def _annotated(model: ir.Model, annotate: Callable[[ir.Value], Annotation]) -> Iterator[None]:
    saved = [(value, value.type, value.shape) for value in all_values(model.graph)]
    try:
        for value, _, _ in saved:
            value.type, value.shape = annotate(value)
        yield
    finally:
        for value, value_type, shape in saved:
            value.type, value.shape = value_type, shape
