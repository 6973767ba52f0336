"""Reads a model file into a sorted, typed graph, or says what is wrong with the file."""

import mmap
from pathlib import Path

import onnx
import onnx.parser
import onnx_ir as ir
from google.protobuf.message import DecodeError

from onnxfix.errors import InputError, first_line
from onnxfix.formats import foreign_format
from onnxfix.graph.declarations import set_trust
from onnxfix.graph.inference.shapes import infer
from onnxfix.graph.io.mistyped import retype_casts
from onnxfix.graph.io.operands import align_slopes, retype_integers
from onnxfix.graph.labels import label
from onnxfix.graph.proto.sanitize import Repairs, sanitize
from onnxfix.graph.proto.serialize import DECLARED, inline
from onnxfix.graph.proto.weights import (
    LARGE_BYTES,
    FileTensor,
    is_large,
    locate_external,
    replace_tensors,
)
from onnxfix.graph.proto.wire import Span, strip_weights
from onnxfix.graph.schemas import find_schema, schema
from onnxfix.graph.scopes import all_graphs, all_values, subgraphs, walk

OLDEST_OPSET = 7


def load(path: Path, trusted: bool = False) -> ir.Model:
    """Load a `.onnx` or `.onnxtxt` file. Large weights are left on disk until they are needed.

    What a `trusted` model declares counts as known: see `declarations`.
    """
    try:
        proto, spans = _read(path)
        return _convert(proto, path, spans, trusted)
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    except OSError as error:
        raise InputError(f"{path}: {error.strerror or error}") from None


def from_proto(proto: onnx.ModelProto) -> ir.Model:
    """Load a model that holds all its weights. `proto` is consumed: pass a copy to keep it."""
    return _convert(proto, None, {})


def repairs_of(model: ir.Model) -> Repairs:
    """What loading repaired and no rule has reported yet."""
    return model.meta.setdefault("repairs", Repairs())


def external_files(model: ir.Model) -> set[Path]:
    """The weight files that the model referred to when it was loaded."""
    return model.meta.setdefault("external_files", set())


def is_text(path: Path) -> bool:
    return path.suffix.lower() == ".onnxtxt"


def sort(model: ir.Model) -> bool:
    """Put the nodes in an order that they can run in. Returns whether they were out of order."""
    if _is_sorted(model.graph, set()):
        return False
    try:
        model.graph.sort()
    except ValueError:
        raise InputError(f"its graph has a cycle through node {_on_cycle(model)!r}") from None
    return True


def _read(path: Path) -> tuple[onnx.ModelProto, dict[int, Span]]:
    if reason := foreign_format(path):
        raise InputError(reason)
    if not path.is_file():
        raise InputError("it is not a regular file" if path.exists() else "no such file")
    if path.stat().st_size == 0:
        raise InputError("the file is empty")
    if is_text(path):
        return _parse_text(path), {}
    try:
        with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
            structure, spans = strip_weights(data, LARGE_BYTES)
        return onnx.ModelProto.FromString(structure), spans
    except DecodeError:
        raise InputError("the file is truncated, corrupt or not an ONNX model") from None


def _parse_text(path: Path) -> onnx.ModelProto:
    try:
        return onnx.parser.parse_model(path.read_text("utf-8-sig"))
    except (onnx.parser.ParseError, ValueError, RuntimeError, IndexError, DecodeError) as error:
        detail = error.args[0] if error.args else ""
        text = detail.decode(errors="replace") if isinstance(detail, bytes) else str(error)
        raise InputError(f"it is not valid ONNX text: {' '.join(text.split())[:300]}") from None


def _convert(
    proto: onnx.ModelProto, path: Path | None, spans: dict[int, Span], trusted: bool = False
) -> ir.Model:
    if not proto.HasField("graph"):
        raise InputError("it holds no graph: the file is truncated or not an ONNX model")
    if not proto.graph.output:
        raise InputError("its graph has no outputs")
    if not proto.opset_import:
        raise InputError("it declares no opset: the file is truncated or predates ONNX 1.0")
    try:
        repairs = sanitize(proto)
        model = ir.serde.deserialize_model(proto)
        model.meta["repairs"] = repairs
        set_trust(model, trusted)
        _attach_weights(model, path, {proto.graph.initializer[i].name: s for i, s in spans.items()})
        _check_nodes(model)
        repairs.unsorted = sort(model)
        for value in all_values(model.graph):
            if value.producer() is not None and (value.type or value.shape is not None):
                value.meta[DECLARED] = (value.type, value.shape)
        repairs.mistyped_casts = retype_casts(model)
        repairs.stale = infer(model)
        repairs.mistyped_integers = retype_integers(model)
        repairs.channel_slopes = align_slopes(model)
    except (ir.serde.SerdeError, ValueError, TypeError, KeyError, IndexError) as error:
        raise InputError(f"it is not a valid ONNX model: {first_line(error)}") from None
    return model


def _attach_weights(model: ir.Model, path: Path | None, spans: dict[str, Span]) -> None:
    def resolve(tensor: ir.TensorProtocol) -> ir.TensorProtocol:
        if min(tensor.shape.numpy(), default=0) < 0:
            raise InputError(f"weight {tensor.name!r} has a negative dimension")
        if not isinstance(tensor, ir.ExternalTensor):
            return tensor
        if path is None:
            raise InputError(f"weight {tensor.name!r} is external: pass the model's path instead")
        located = locate_external(tensor, path)
        external_files(model).add(located.file)
        return located if is_large(located) else inline(located)

    replace_tensors(model, resolve)
    for name, span in spans.items():
        value = model.graph.initializers[name]
        assert value.const_value is not None and path is not None
        if value.const_value.nbytes != span.length:
            raise InputError(f"weight {name!r} does not have as many bytes as its shape needs")
        value.const_value = FileTensor(value.const_value, path, span.offset, location="")
    for graph in all_graphs(model.graph):
        for tensor in (value.const_value for value in graph.initializers.values()):
            if isinstance(tensor, ir.TensorProtoTensor):
                _check_contents(tensor)


def _check_contents(tensor: ir.TensorProtoTensor) -> None:
    try:
        onnx.checker.check_tensor(tensor.raw)
        if not is_large(tensor):
            tensor.numpy()
    except (onnx.checker.ValidationError, ValueError):
        raise InputError(f"weight {tensor.name!r} lacks the data that its shape needs") from None


def _check_nodes(model: ir.Model) -> None:
    opset = model.opset_imports.setdefault("", 17)
    for node in walk(model.graph):
        node.version = model.opset_imports.setdefault(node.domain, 1)
        if opset < OLDEST_OPSET and not node.domain and not _means_the_same_later(node):
            raise InputError(
                f"its opset {opset} is older than {OLDEST_OPSET}, which onnxruntime needs for "
                f"{node.op_type}; export it again with a newer opset"
            )
        if not node.outputs or not node.op_type:
            raise InputError(f"node {label(node)!r} has no outputs or no operator")
        if (definition := schema(node)) and len(node.inputs) < definition.min_input:
            raise InputError(
                f"{node.op_type} node {label(node)!r} has {len(node.inputs)} inputs, and needs "
                f"{definition.min_input} at opset {node.version}"
            )


def _means_the_same_later(node: ir.Node) -> bool:
    later = find_schema(node.op_type, OLDEST_OPSET, "")
    return later is not None and later.since_version <= (node.version or 0)


def _is_sorted(graph: ir.Graph, seen: set[ir.Node]) -> bool:
    for node in graph:
        if any(source not in seen for source in node.predecessors()):
            return False
        if not all(_is_sorted(subgraph, seen) for subgraph in subgraphs(node)):
            return False
        seen.add(node)
    return True


def _on_cycle(model: ir.Model) -> str:
    import graphlib

    sources = {
        node: [*node.predecessors(), *(inner for body in subgraphs(node) for inner in body)]
        for node in walk(model.graph)
    }
    try:
        graphlib.TopologicalSorter(sources).prepare()
    except graphlib.CycleError as error:
        return label(error.args[1][0])
    return "?"
