"""What a diagnosis arrives at, before it is put into a `Result`."""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Literal

import onnx_ir as ir

from onnxfix.diagnosis.sampled_model import SampledModel
from onnxfix.graph import location_of
from onnxfix.results.diagnosis import Cause, Divergence
from onnxfix.results.figures import Figures

JUMP = 10
"""An error that grows this many times at one node has jumped, not drifted."""


@dataclass(frozen=True)
class Cure:
    """The command to run on the model that holds the fault."""

    verb: Literal["apply", "check", "diagnose", "inspect", "trtexec"]
    flags: tuple[str, ...] = ()
    tf32: bool = True
    """For trtexec, whose flags come from a build plan."""


@dataclass(frozen=True)
class Part:
    sampled: SampledModel
    nodes: Collection[ir.Node]
    """If there are none, the fault is in the file as a whole."""
    renames: Mapping[str, str] = field(default_factory=dict)
    """Between two models, the other one's name for each input that they share."""


@dataclass(frozen=True)
class Culprit:
    divergence: Divergence
    part: Part
    """The fewest nodes that are known to show it."""
    cure: Cure | None = None
    counterpart: Part | None = None
    """Between two models, what stands in their place in the other."""


@dataclass
class Conclusion:
    method: Literal["engine", "build", "simulation", "models"]
    summary: str
    culprit: Culprit | None = None
    notes: list[str] = field(default_factory=list)
    figures: Figures | None = None


def divergence(
    at: ir.Value, cause: Cause, detail: str, advice: str, error: float | None = None
) -> Divergence:
    error = error if error is not None and math.isfinite(error) else None
    where = location_of(at.producer()) | {"tensor": at.name}
    return Divergence(cause=cause, detail=detail, advice=advice, error=error, **where)
