"""A diagnosis and an inspection, as sentences and rows that every view shares."""

from collections.abc import Iterator, Sequence

from onnxfix.results import Result
from onnxfix.results.diagnosis import Cause, Divergence
from onnxfix.results.inspection import Dimension, Inspection

CAUSES: dict[Cause, str] = {
    "operator": "one operator is computed wrongly",
    "fusion": "a fusion fault",
    "tf32": "only TF32 rounding",
    "overflow": "overflow",
    "underflow": "underflow",
    "cancellation": "cancellation",
    "rounding": "rounding that the node magnifies",
    "drift": "drift",
    "output-order": "the outputs are in another order",
    "different-node": "the models differ here",
    "build-failure": "the build fails",
    "run-failure": "the engine fails to run",
}


def place(found: Divergence) -> str:
    if found.node is None:
        return f"tensor {found.tensor!r}" if found.tensor else "the model as a whole"
    return f"{found.operator} node {found.node!r}"


def diagnosis_verdict(result: Result) -> str:
    if (found := result.first_divergence) is not None:
        return f"First divergence at {place(found)}: {CAUSES[found.cause]}."
    simulated = result.diagnosis is not None and result.diagnosis.method == "simulation"
    return "No divergence in simulation." if simulated else "No divergence."


def diagnosis_rows(result: Result) -> Iterator[tuple[str, str]]:
    """A short label and a sentence for each line."""
    if (diagnosis := result.diagnosis) is None:
        return
    builds = f" ({diagnosis.builds} build(s))" if diagnosis.builds else ""
    yield "method", f"{diagnosis.summary}{builds}"
    yield from (("note", note) for note in diagnosis.notes)
    if (found := result.first_divergence) is not None:
        holder = f" of {found.model}" if result.original else ""
        yield "node", place(found) + holder + (f" ({found.origin})" if found.origin else "")
        yield "cause", f"{found.cause}: {found.detail}"
        yield "cure", found.advice
    if (repro := diagnosis.repro) is not None:
        outcome = "it still fails" if repro.still_fails else "it does NOT fail on its own"
        yield "repro", f"wrote {repro.model} ({repro.nodes} node(s)) and {repro.inputs}; {outcome}"
        yield "versions", repro.versions
        yield "command", repro.command


def binding_table(inspection: Inspection) -> list[tuple[str, ...]]:
    rows: list[tuple[str, ...]] = [("ONNX", inspection.source, "kind", "type", "shape", "name")]
    for binding in inspection.bindings:
        positions = (binding.onnx_position, binding.engine_position)
        cells = ("-" if position is None else str(position) for position in positions)
        rows.append((*cells, binding.kind, binding.dtype, str(list(binding.shape)), binding.name))
    return rows


def dimension_table(dimensions: Sequence[Dimension]) -> list[tuple[str, ...]]:
    rows: list[tuple[str, ...]] = [("name", "kind", "axes", "sizes")]
    for found in dimensions:
        more = f" and {len(found.axes) - 1} more" if len(found.axes) > 1 else ""
        rows.append((found.name, found.kind, found.axes[0] + more, found.rule))
    return rows


def layer_table(inspection: Inspection) -> list[tuple[str, ...]]:
    rows: list[tuple[str, ...]] = [("kind", "precision", "layer", "ONNX nodes")]
    layers = inspection.layers
    return rows + [(x.kind, x.precision or "-", x.name, " + ".join(x.nodes) or "-") for x in layers]


def inspection_verdict(result: Result) -> str:
    if result.inspection is None or result.findings:
        return "TensorRT makes no engine of it."
    layers, bindings = result.inspection.layers, result.inspection.bindings
    fused = sum(len(layer.nodes) > 1 for layer in layers)
    moved = any(binding.onnx_position != binding.engine_position for binding in bindings)
    warning = " The positions of the bindings differ: bind them by name." if moved else ""
    return f"{len(layers)} layer(s), of which {fused} fuse several nodes.{warning}"
