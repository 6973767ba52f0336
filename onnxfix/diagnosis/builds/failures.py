"""Shrinks a model that TensorRT cannot build or run to the fewest nodes that fail alike."""

from collections.abc import Callable
from contextlib import suppress

import onnx_ir as ir

from onnxfix.diagnosis.conclusion import Culprit, Part, divergence
from onnxfix.diagnosis.pieces import reads
from onnxfix.diagnosis.remedies import remedy
from onnxfix.diagnosis.sampled_model import SampledModel
from onnxfix.graph import label, operator, with_inner
from onnxfix.progress import announce
from onnxfix.results.diagnosis import Cause, Divergence
from onnxfix.runtime.tensorrt.client import OutOfTime
from onnxfix.runtime.tensorrt.failures import EngineFailure, Phase

# After the two bisections, each further build can only take out a few nodes.
_TRIMMING_BUILDS = 40
_NODES_NAMED = 6
_CAUSES: dict[Phase, Cause] = {
    "parser": "build-failure",
    "builder": "build-failure",
    "engine": "run-failure",
}

Fails = Callable[[list[ir.Node]], bool]


def failure_of(sampled: SampledModel, run: bool) -> EngineFailure | None:
    try:
        sampled.build()
        if run:
            sampled.on_gpu()
    except EngineFailure as failure:
        return failure
    return None


def failing_nodes(
    sampled: SampledModel, failure: EngineFailure
) -> tuple[list[ir.Node], EngineFailure]:
    """The fewest nodes that were seen to fail alike, if any were, and how they did."""
    latest = failure
    fewest: list[ir.Node] = []

    def fails(nodes: list[ir.Node]) -> bool:
        nonlocal latest, fewest
        if not nodes:
            return False
        with sampled.piece(dict.fromkeys(nodes)) as piece:
            found = failure_of(piece, run=failure.phase == "engine")
        if found is None or found.kind != failure.kind:
            return False
        latest, fewest = found, nodes
        announce(f"it fails alike on {len(nodes)} node(s)")
        return True

    graph = sampled.graph
    nodes = [node for node in graph if node.op_type != "Constant"] or list(graph)
    with suppress(OutOfTime):
        if not fails(_refused(sampled, failure)):
            nodes = shrink(nodes, fails)
            if not fewest:
                fails(nodes)
    return fewest, latest


def _refused(sampled: SampledModel, failure: EngineFailure) -> list[ir.Node]:
    """The node that the parser named, or the one that holds it."""
    refused = label(failure.node) if failure.node and failure.phase == "parser" else ""
    nodes = (node for node in sampled.graph if node.op_type != "Constant")
    return [node for node in nodes if refused in map(label, with_inner(node))][:1]


def diagnose_failure(sampled: SampledModel, failure: EngineFailure) -> Culprit:
    (nodes, latest), named = failing_nodes(sampled, failure), _refused(sampled, failure)
    if not nodes:
        return _beyond_nodes(sampled, failure, named)
    advice, cure = remedy(sampled, nodes)
    shown = ", ".join(f"{operator(node)} {label(node)!r}" for node in nodes[-_NODES_NAMED:])
    extent = "it fails alone" if len(nodes) == 1 else f"{len(nodes)} nodes fail together: {shown}"
    culprit = next((node for node in nodes if node in named), nodes[-1])
    found = divergence(
        culprit.outputs[0],
        _CAUSES[failure.phase],
        f"{str(latest).rstrip('.')}; {extent}",
        advice,
    )
    return Culprit(found, Part(sampled, nodes), cure)


def _beyond_nodes(sampled: SampledModel, failure: EngineFailure, named: list[ir.Node]) -> Culprit:
    """For a fault that goes when nodes are cut out, as one in an unused weight does."""
    advice, cure = remedy(sampled, named)
    found = Divergence(
        node=label(named[0]) if named else None,
        operator=operator(named[0]) if named else None,
        cause=_CAUSES[failure.phase],
        detail=f"{str(failure).rstrip('.')}; the nodes pass once they are cut out of the file",
        advice=advice,
    )
    return Culprit(found, Part(sampled, ()), cure)


def shrink(nodes: list[ir.Node], fails: Fails) -> list[ir.Node]:
    """`nodes` fail, and so does the result."""
    nodes = _shortest(len(nodes), lambda count: nodes[:count], fails)
    if len(nodes) > 1 and fails(nodes[-1:]):
        return nodes[-1:]
    if len(feeding := _feeding_last(nodes)) < len(nodes) and fails(feeding):
        nodes = feeding
    nodes = _shortest(len(nodes), lambda count: nodes[len(nodes) - count :], fails)
    return _trimmed(nodes, fails)


def _shortest(length: int, take: Callable[[int], list[ir.Node]], fails: Fails) -> list[ir.Node]:
    passing, failing = 0, length
    while failing - passing > 1:
        middle = (passing + failing) // 2
        passing, failing = (passing, middle) if fails(take(middle)) else (middle, failing)
    return take(failing)


def _feeding_last(nodes: list[ir.Node]) -> list[ir.Node]:
    needed: set[ir.Node | None] = set(nodes[-1:])
    for node in reversed(nodes):
        if node in needed:
            needed.update(value.producer() for value in reads(node))
    return [node for node in nodes if node in needed]


def _trimmed(nodes: list[ir.Node], fails: Fails) -> list[ir.Node]:
    """Takes ever shorter runs out from between the first node and the last."""
    size, start = len(nodes) // 2, 1
    for _ in range(_TRIMMING_BUILDS):
        if start >= len(nodes) - 1:
            size, start = size // 2, 1
        if size == 0 or len(nodes) <= 2:
            break
        rest = nodes[:start] + nodes[min(start + size, len(nodes) - 1) :]
        nodes, start = (rest, start) if fails(rest) else (nodes, start + size)
    return nodes
