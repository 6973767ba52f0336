"""Names the way in which rounding ruined a tensor, and the node where that began."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np
import onnx_ir as ir

from onnxfix.diagnosis.conclusion import JUMP, Culprit, Cure, Part, divergence
from onnxfix.diagnosis.pieces import computed, neighbourhood, reads, upstream
from onnxfix.diagnosis.sampled_model import SampledModel
from onnxfix.diagnosis.survey import Survey
from onnxfix.graph import all_values, constant, dims
from onnxfix.precision.interval import FP16_LARGEST
from onnxfix.results.diagnosis import Cause
from onnxfix.verification.audit import Harm, RuinedTensor
from onnxfix.verification.compare import Difference

_FP16_SMALLEST = 2.0**-24
_FP16_ROUNDING = 2.0**-11
_SUBTRACTING = ("Add", "Celu", "Elu", "ReduceMean", "ReduceSum", "Selu", "Sub", "Sum")
_EPSILON_STEPS = 3
"""From an epsilon to the division: Add, Sqrt, Reciprocal, Mul."""


@dataclass(frozen=True)
class RoundingCauses:
    sampled: SampledModel
    exact: Survey
    errors: Mapping[str, float]
    conversion: str | None
    reduced: bool

    def of_tensor(self, ruined: RuinedTensor) -> Culprit:
        value = next(v for v in all_values(self.sampled.graph) if v.name == ruined.tensor)
        said = f"{ruined.tensor!r} {ruined.harm} ({ruined.evidence})"
        if ruined.harm == Harm.OVERFLOW:
            return self._fault(value, "overflow", f"{said}, and FP16 ends at {FP16_LARGEST:g}")
        if not math.isfinite(self._error(value)) and (culprit := self._lost_constant(value)):
            return culprit
        if ruined.harm == Harm.UNDERFLOW:
            return self._fault(value, "underflow", f"{said}, and FP16 loses digits below 6.1e-05")
        if ruined.tensor not in self.errors:  # inside a subgraph, or a constant
            return self._fault(value, "rounding", said)
        return self._last_jump(value) or self._drift(value)

    def behind(self, gap: Difference, tolerance: float) -> Culprit:
        """The first tensor from which the error stays over the tolerance, up to the output."""
        output = self.sampled.graph.outputs[self.sampled.outputs.index(gap.output)]
        region = upstream([output], lambda value: self._error(value) > tolerance)
        first = next((v for v in computed(self.sampled.graph).values() if v in region), output)
        if not self.reduced:
            detail = f"TF32 gives {first.name!r} an error of {self._error(first):.2g}"
            return self._fault(first, "tf32", detail, radius=0)
        return self._last_jump(first) or self._drift(first)

    def _last_jump(self, value: ir.Value) -> Culprit | None:
        """Goes back along the largest errors, for as long as they are more than rounding."""
        while (node := value.producer()) is not None:
            source = max(reads(node), key=self._error, default=value)
            error, before = self._error(value), self._error(source)
            if error > JUMP * max(before, _FP16_ROUNDING):
                cancels = node.op_type in _SUBTRACTING
                detail = (
                    f"the error jumps from {before:.2g} to {error:.2g} in {value.name!r}, which "
                    f"reaches {self._peak(value):.3g} where its inputs reach "
                    f"{max(map(self._peak, reads(node)), default=0):.3g}"
                )
                return self._fault(value, "cancellation" if cancels else "rounding", detail)
            if source is value or before <= JUMP * _FP16_ROUNDING:
                break
            value = source
        return None

    def _drift(self, value: ir.Value) -> Culprit:
        detail = (
            f"the error grows gradually, with no jump, to {self._error(value):.2g} "
            f"in {value.name!r}"
        )
        culprit = self._fault(value, "drift", detail)
        before = upstream([value])
        nodes = [node for node in self.sampled.graph if not before.isdisjoint(node.outputs)]
        return replace(culprit, part=Part(self.sampled, nodes))

    def _lost_constant(self, value: ir.Value) -> Culprit | None:
        """A NaN that comes of a constant which FP16 cannot hold."""
        values = [value]
        for step in range(_EPSILON_STEPS + 1):
            nodes = [(v, node) for v in values if (node := v.producer()) is not None]
            values = [source for _, node in nodes for source in reads(node)]
            for result, node in nodes:
                small = (v for v in reads(node) if math.prod(n or 0 for n in dims(v) or ()) <= 64)
                for size in (
                    np.abs(a).max(initial=0) for v in small if (a := _floats(v)) is not None
                ):
                    if size > FP16_LARGEST and not step:
                        detail = f"its constant {size:.3g} is infinite in FP16, which gives NaN"
                        return self._fault(result, "overflow", detail, radius=0)
                    if size < _FP16_SMALLEST / 2 and node.op_type in ("Add", "Max"):
                        detail = (
                            f"its epsilon {size:.3g} is zero in FP16, and {value.name!r} is NaN"
                        )
                        return self._fault(result, "underflow", detail, radius=step)
        return None

    def _fault(self, value: ir.Value, cause: Cause, detail: str, radius: int = 0) -> Culprit:
        advice = "Let onnxfix convert the model: it rescales such nodes, or keeps them in FP32."
        cure = Cure("apply", ("--precision", self.conversion or "fp16"))
        if not self.reduced:
            advice = (
                "This is rounding, not a fault. Give trtexec --noTF32 to trade speed for digits."
            )
            cure = Cure("trtexec", tf32=False)
        found = divergence(value, cause, detail, advice, self.errors.get(value.name or ""))
        node = value.producer()
        inside = node is not None and node.graph is self.sampled.graph
        around = neighbourhood([node], radius) if node and inside else set(self.sampled.graph)
        return Culprit(
            found, Part(self.sampled, [n for n in self.sampled.graph if n in around]), cure
        )

    def _error(self, value: ir.Value) -> float:
        return self.errors.get(value.name or "", 0.0)

    def _peak(self, value: ir.Value) -> float:
        return self.exact[value.name].peak if value.name and value.name in self.exact else 0.0


def _floats(value: ir.Value) -> np.ndarray | None:
    is_float = value.dtype is not None and value.dtype.is_floating_point()
    array = constant(value) if is_float else None
    return None if array is None else array.astype(np.float64)
