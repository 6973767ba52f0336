"""Faults in a model's sizes and inputs that onnxfix names, and leaves to the user."""

import math
import re
from collections.abc import Iterator
from dataclasses import replace

import onnx_ir as ir

from onnxfix.finding_kinds import FindingKind
from onnxfix.graph import dims, location_of, runtime_inputs
from onnxfix.graph.traits import VIEWS
from onnxfix.graph.walks import behind
from onnxfix.results import Finding
from onnxfix.settings import Settings
from onnxfix.sizing.baking import baked_sizes, folded_batch
from onnxfix.sizing.request import Request, given_ranks, is_pinned
from onnxfix.sizing.solution import Solution, solve
from onnxfix.sizing.space import Sizes
from onnxfix.sizing.volumes import MAX_VOLUME, Volumes, shrunk
from onnxfix.targets import Target
from onnxfix.targets.capabilities import EVERY_TENSOR_UNDER_2_31

# TensorFlow names a constant after the operand that it is: `normalization/Sub/y:0`.
_TENSORFLOW_CONSTANT = re.compile(r".+/.+/(x|y|Const(_\d+)?|resource)(:0)?")


def size_findings(model: ir.Model, settings: Settings, target: Target) -> list[Finding]:
    """Raises `InputError` for given sizes that the model does not take."""
    solution = solve(model, given_ranks(settings))
    found = (
        *_baked(solution, settings),
        *_too_large(Request(solution, settings), target),
        *_constant_inputs(model),
    )
    return [finding for finding in found if settings.wants(finding.rule)]


def _baked(solution: Solution, settings: Settings) -> Iterator[Finding]:
    for baked in baked_sizes(solution):
        is_batch = solution.batch_axes.issuperset(baked.sizes)  # a rule reports that
        if not is_batch and not is_pinned(solution, settings, baked.sizes):
            yield FindingKind.BAKED_SIZE.finding(
                baked.complaint(solution),
                severity="warning",
                advice="It is verified and built at that size. For others, export it again with "
                "the constant computed from the input's shape.",
                **location_of(baked.node),
            )
    folded = folded_batch(solution)
    if folded is not None and not is_pinned(solution, settings, folded.sizes):
        (called,) = (solution.names[name] for name in folded.sizes)
        yield FindingKind.FOLDED_BATCH.finding(
            f"whatever {called!r} is, the output has a batch of 1, because of {folded.cause()}",
            advice=f"Pass --dynamic-batch to keep the items apart, or --dim {called}=1.",
            **location_of(folded.node),
        )


def _too_large(request: Request, target: Target) -> Iterator[Finding]:
    solution, volumes = request.solution, Volumes(request.solution)
    point = solution.space.near(dict.fromkeys(solution.free, 1))
    for given in (request.low, request.usual, request.high):
        point |= request.bounds_of(given)
    over = [
        (v, shape)
        for shape, values in volumes.shapes(point)
        for v in values
        if math.prod(shape) > MAX_VOLUME
    ]
    if not over:
        return
    refused = [
        (value, shape)
        for value, shape in over
        if target.includes(EVERY_TENSOR_UNDER_2_31) or _is_convolved(value)
    ]
    value, shape = max(refused or over, key=lambda pair: math.prod(pair[1]))
    finding = FindingKind.TENSOR_VOLUME.finding(
        f"tensor {value.name!r} reaches {shape}, which is {math.prod(shape):,} elements; "
        f"{target} takes at most {MAX_VOLUME:,}{'' if refused else ' in some layers'}",
        advice=_largest_that_fits(solution, volumes, point),
        **location_of(value.producer()),
    )
    yield replace(finding, blocks_build=True) if refused else replace(finding, severity="warning")


def _is_convolved(value: ir.Value) -> bool:
    nodes = filter(None, (value.producer(), *value.consumers()))
    return any(node.op_type in ("Conv", "ConvTranspose") for node in nodes)


def _largest_that_fits(solution: Solution, volumes: Volumes, point: Sizes) -> str:
    def fits(sizes: Sizes) -> bool:
        return volumes.largest(sizes) <= MAX_VOLUME

    options = []
    for names in (solution.batches.intersection(point), point.keys() - solution.batches):
        if names and fits(smaller := shrunk(point, names, fits, solution.space.near)):
            options.append(
                ", ".join(f"{solution.names[n]} = {smaller[n]}" for n in point if n in names)
            )
    if not options:
        return "Export it for smaller inputs, and run it on tiles."
    return f"The largest size that fits is {', or else '.join(options)}."


def _constant_inputs(model: ir.Model) -> Iterator[Finding]:
    kind = FindingKind.CONSTANT_INPUT
    for value in runtime_inputs(model)[1:] if model.producer_name == "tf2onnx" else ():
        if _TENSORFLOW_CONSTANT.fullmatch(value.name or "") and None not in (dims(value) or ()):
            yield kind.finding(
                f"input {value.name!r} looks like a layer's constant that tf2onnx left as an input",
                severity="warning",
                advice=f"Give it the layer's value with --bind {value.name}=FILE.npy.",
            )
    for node in (node for node in model.graph if node.op_type == "If"):
        flag = behind(node.inputs[0], *VIEWS, "Cast", "Not")
        if flag is None or flag not in runtime_inputs(model):
            continue
        if "use_cache" in (flag.name or ""):
            yield kind.finding(
                f"input {flag.name!r} chooses between two branches whose results differ in "
                "shape, which one engine may not be able to hold",
                severity="warning",
                advice=f"Build an engine for each, with --bind {flag.name}=true and =false.",
                **location_of(node),
            )
