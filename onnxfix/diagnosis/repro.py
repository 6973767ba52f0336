"""Writes the smallest model that shows a fault, with the inputs that reach it."""

import io
import zipfile
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from pathlib import Path

import numpy as np
import onnx_ir as ir

from onnxfix.diagnosis.conclusion import Culprit, Part
from onnxfix.files import atomic_write, link_notes
from onnxfix.graph import runtime_inputs
from onnxfix.graph.io.load import load
from onnxfix.graph.io.publish import Sources, publish
from onnxfix.runtime.inputs.samples import Tensors


def companions(path: Path) -> tuple[Path, Path]:
    """Where the inputs go, and the other model's piece."""
    return path.with_suffix(".npz"), path.with_suffix(f".against{path.suffix}")


def write_repro(
    culprit: Culprit, path: Path, between_models: bool, sources: Sources
) -> tuple[int, list[str]]:
    """Returns the number of nodes, and notes for the user. `fault` is on one sample."""
    inputs_path, other_path = companions(path)
    feeds: dict[str, np.ndarray] = {}
    notes = link_notes(inputs_path)
    with ExitStack() as pieces:
        models = {path: pieces.enter_context(_cut(culprit.part, feeds))}
        if between_models and culprit.counterpart is not None:
            models[other_path] = pieces.enter_context(_cut(culprit.counterpart, feeds))
        elif between_models:
            models[other_path] = _bypassed(models[path])
        if between_models:
            _give_same_inputs(models.values(), feeds)
        for place, model in models.items():
            notes += publish(model, place, sources)
    _write_inputs(inputs_path, feeds)
    return len(models[path].graph), notes


@contextmanager
def _cut(part: Part, feeds: dict[str, np.ndarray]) -> Iterator[ir.Model]:
    """The model's weights can be read only inside the block."""
    nodes = dict.fromkeys(part.nodes)
    with part.sampled.piece(nodes) if nodes else nullcontext(part.sampled) as piece:
        model = load(piece.file.path)
        for value in runtime_inputs(model):
            name = value.name or ""
            value.name = part.renames.get(name, f"other/{name}" if name in feeds else name)
            feeds.setdefault(value.name, piece.samples[0][name])
        yield model


def _bypassed(model: ir.Model) -> ir.Model:
    """What a model that lacks the node computes: its input."""
    source = model.graph.inputs[0]
    outputs = [ir.Value(name=value.name, type=source.type) for value in model.graph.outputs]
    copy = ir.Value(name=source.name, type=source.type, shape=source.shape)
    nodes = [ir.node("Identity", [copy], outputs=[output]) for output in outputs]
    graph = ir.Graph([copy], outputs, nodes=nodes, opset_imports=model.opset_imports, name="bypass")
    return ir.Model(graph, ir_version=model.ir_version)


def _give_same_inputs(models: Iterable[ir.Model], feeds: Tensors) -> None:
    for model in models:
        present = {value.name for value in model.graph.inputs}
        for name in (name for name in feeds if name not in present):
            kind = ir.TensorType(ir.DataType.from_numpy(feeds[name].dtype))
            model.graph.inputs.append(
                ir.Value(name=name, type=kind, shape=ir.Shape(feeds[name].shape))
            )


def _write_inputs(path: Path, feeds: Tensors) -> None:
    # Not numpy.savez, which takes the names as keywords and so refuses one such as `file`.
    with atomic_write(path) as file, zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, array in feeds.items():
            data = io.BytesIO()
            plain = array.astype({"O": str, "V": np.float32}.get(array.dtype.kind, array.dtype))
            np.save(data, plain, allow_pickle=False)
            archive.writestr(f"{name}.npy", data.getvalue())
