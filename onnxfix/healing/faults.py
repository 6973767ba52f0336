"""Finds the next fault of a model's engine."""

from dataclasses import dataclass

import onnx_ir as ir

from onnxfix.diagnosis.builds.failures import failing_nodes, failure_of
from onnxfix.diagnosis.engine.measurements import Measurement, measure
from onnxfix.diagnosis.engine.tracing import Tracer
from onnxfix.diagnosis.pieces import computed
from onnxfix.diagnosis.sampled_model import SampledModel
from onnxfix.graph import label
from onnxfix.graph.traits import SIZE_READERS
from onnxfix.healing.cures import BARRIER, Cure, suits
from onnxfix.healing.options import Treatment, treatments, twins
from onnxfix.healing.rewrites import SPLIT_GROUPS, rival_convolutions
from onnxfix.runtime.tensorrt.client import OutOfTime
from onnxfix.runtime.tensorrt.failures import EngineFailure
from onnxfix.verification.compare import NOISE_FACTOR

_TWINS_PROBED = 15
_TENSORS_NAMED = 3

Symptom = EngineFailure | dict[str, Measurement]
"""How a model fails; or else its tensors, as its engine computes them."""


@dataclass(eq=False)
class Fault:
    node: ir.Node
    description: str
    treatments: list[Treatment]
    failing: list[ir.Node]
    """The fewest nodes on which the build or the run fails, if it does."""
    wrong: Measurement | None = None
    """Otherwise, the first tensor that is wrong."""
    probes: tuple[str, ...] = ()
    """That tensor, and those that the same fault may spoil in other layers."""
    is_guess: bool = False
    """It was not traced, so only its own cure can confirm it."""


def examine(sampled: SampledModel, runs: bool, probes: tuple[str, ...] = ()) -> Symptom:
    """One build. Unless the engine `runs`, a model that builds has no symptom."""
    try:
        return measure(sampled, probes) if runs else failure_of(sampled, run=False) or {}
    except EngineFailure as failure:
        return failure


def is_sound(symptom: Symptom) -> bool:
    return not isinstance(symptom, EngineFailure) and not any(t.wrong for t in symptom.values())


def summary(symptom: Symptom) -> str:
    if isinstance(symptom, EngineFailure):
        return f"TensorRT fails: {symptom}"
    wrong = [tensor.gap.description for tensor in symptom.values() if tensor.wrong]
    return "; ".join(wrong[:_TENSORS_NAMED]) or "nothing is wrong"


def suspected(sampled: SampledModel, symptom: Symptom) -> Fault | None:
    """A fault that cannot be traced well, since it spoils tensors that do not depend on it."""
    if isinstance(symptom, EngineFailure) or is_sound(symptom) or sampled.kernels != "specialised":
        return None
    if (rivals := rival_convolutions(sampled.graph)) is None:
        return None
    (node, other), wrong = rivals, next(tensor for tensor in symptom.values() if tensor.wrong)
    description = (
        f"in the engine {wrong.gap.description}, and {label(other)!r} has as many groups as this "
        "node and another kernel"
    )
    cure = Cure(SPLIT_GROUPS, node.outputs[0].name or "")
    probes = tuple(name for name in symptom if name not in sampled.outputs)
    return Fault(node, description, [(cure,)], [], wrong, probes, is_guess=True)


def locate(sampled: SampledModel, symptom: Symptom) -> Fault | None:
    """None if no node holds it. When time runs out, it is the best guess so far, with no cures."""
    if isinstance(symptom, EngineFailure):
        return _failure(sampled, symptom)
    tracer = Tracer(sampled, symptom)
    try:
        fused = tracer.locate()
    except OutOfTime:
        description = f"in the engine {tracer.wrong.gap.description}, from this node or one before"
        return Fault(tracer.nodes[-1], description, [], [])
    wrong, name = tracer.wrong, tracer.wrong.gap.output
    if fused is None and wrong.gap.error <= NOISE_FACTOR * wrong.noise:
        return None  # an output that only scrutiny objects to
    node, options = tracer.nodes[-1], treatments(tracer.nodes)
    evidence = "where the node's inputs agree"
    if fused is not None and (source := fused.producer()) is not None:
        readers = [reader for reader in fused.consumers() if reader.op_type not in SIZE_READERS]
        node, options = source, [(Cure(BARRIER, fused.name or ""),), *treatments([source])]
        options += treatments(readers) if readers else []
        evidence = f"which goes when {fused.name!r} is made an output"
    # A wrong grouped convolution spoils other tensors at random, so a barrier may seem to cure it.
    value = computed(sampled.graph)[name]
    near = (n for n in (value.producer(), *value.consumers()) if n and suits(SPLIT_GROUPS, n))
    options[:0] = [(Cure(SPLIT_GROUPS, n.outputs[0].name or ""),) for n in near][:1]
    description = f"in the engine {wrong.gap.description}, {evidence}"
    probes = (name, *twins(sampled.graph, name)[:_TWINS_PROBED])
    return Fault(node, description, list(dict.fromkeys(options)), [], wrong, probes)


def _failure(sampled: SampledModel, failure: EngineFailure) -> Fault | None:
    nodes, latest = failing_nodes(sampled, failure)
    if not nodes:
        return None
    named = (node for node in nodes if latest.node and label(node) == label(latest.node))
    what = "the engine" if failure.phase == "engine" else "the build"
    together = f" on this node and {len(nodes) - 1} near it" if len(nodes) > 1 else ""
    description = f"{what} fails{together} ({str(latest).rstrip('.')})"
    return Fault(next(named, nodes[-1]), description, treatments(nodes), nodes)
