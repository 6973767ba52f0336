"""Finds a tensor to which TensorRT's parser gives the wrong shape. That needs no GPU."""

from contextlib import suppress

from onnxfix.diagnosis.conclusion import Culprit, Cure, Part, divergence
from onnxfix.diagnosis.pieces import computed, reads
from onnxfix.diagnosis.remedies import remedy
from onnxfix.diagnosis.sampled_model import SampledModel
from onnxfix.results.diagnosis import Divergence
from onnxfix.runtime.inputs.samples import shapes_of
from onnxfix.runtime.tensorrt.failures import EngineFailure
from onnxfix.sizing.naming import differ_in, shared_axes

_SUSPECTS_TRIED = 4


def misshapen(sampled: SampledModel) -> Culprit | None:
    values = computed(sampled.graph)
    for name in list(_disagreements(sampled))[:_SUSPECTS_TRIED]:
        node = values[name].producer()
        assert node is not None
        with sampled.piece([node]) as piece:
            detail = _disagreements(piece).get(name)
        if detail is not None:
            advice, cure = remedy(sampled, [node])
            if rankless := [v.name for v in reads(node) if v.is_graph_input() and v.shape is None]:
                detail += f", because input {rankless[0]!r} declares no rank"
                advice, cure = "Export the model with a shape for that input.", Cure("check")
            found = divergence(values[name], "operator", detail, advice)
            return Culprit(found, Part(sampled, [node]), cure)
    return None


def misnamed(sampled: SampledModel) -> Culprit | None:
    """Axes of one name but different sizes, for which the builder blames whatever node is first."""
    shapes = [shapes_of(sample) for sample in sampled.samples]
    for name, axes in shared_axes(sampled.file.model).items():
        if differ_in(shapes, axes):
            listed = ", ".join(
                f"axis {axis} of {holder!r}" for holder, axis in axes[:_SUSPECTS_TRIED]
            )
            found = Divergence(
                node=None,
                operator=None,
                cause="build-failure",
                detail=f"TensorRT gives axes called {name!r} one size, and these differ: {listed}",
                advice="Give them names of their own, as the rule distinct-dimensions does.",
            )
            return Culprit(found, Part(sampled, ()), Cure("apply"))
    return None


def _disagreements(sampled: SampledModel) -> dict[str, str]:
    parsed = _parsed_shapes(sampled)
    real = sampled.shapes([n for n in computed(sampled.graph) if n in parsed])
    return {
        name: f"TensorRT gives {name!r} the shape {parsed[name]}, and onnxruntime {shape}"
        for name, shape in real.items()
        if len(shape) != len(parsed[name])
        or any(a not in (-1, b) for a, b in zip(parsed[name], shape, strict=True))
    }


def _parsed_shapes(sampled: SampledModel) -> dict[str, list[int]]:
    with suppress(EngineFailure):  # a wrong shape often makes a later node fail
        sampled.runtime.parse(sampled.file.model)
    try:
        layers = sampled.runtime.tensorrt.describe_network()["layers"]
    except EngineFailure:
        return {}
    tensors = (tensor for layer in layers for tensor in layer["outputs"])
    return {tensor["name"]: tensor["shape"] for tensor in tensors if tensor["shape"] is not None}
