"""Finds the tensors that reduced precision damages, whether or not the outputs show it."""

import contextlib
import enum
import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from onnxfix.graph import Array, all_values, label
from onnxfix.runtime.cpu import Session
from onnxfix.runtime.inputs.samples import Tensors
from onnxfix.runtime.simulation.probes import PEAKS, SKETCH, Probes
from onnxfix.runtime.simulation.rounding import Rounding, simulate, widen
from onnxfix.runtime.worker import WorkerError

_FP16_OVERFLOW = 65520.0
_FP16_SMALLEST_NORMAL = 2.0**-14
_RUINOUS_ERROR = {ir.DataType.FLOAT16: 0.1, ir.DataType.BFLOAT16: 0.3}
# A sketch of a sparse tensor may hold nothing but its negligible elements.
_NEGLIGIBLE = 0.05
_SAMPLES_COMPARED = 4


class Harm(enum.StrEnum):
    OVERFLOW = "overflows"
    UNDERFLOW = "underflows"
    LOST_DIGITS = "loses its digits"


@dataclass(frozen=True)
class RuinedTensor:
    tensor: str
    node: str
    harm: Harm
    evidence: str

    def __str__(self) -> str:
        return f"tensor {self.tensor!r} of node {self.node!r} {self.harm} ({self.evidence})"


class Audit:
    """Pass `instrument` to a session as its edit, and each of its results through `record`."""

    def __init__(self, tf32: bool = True) -> None:
        self._tf32 = tf32
        self._roundings: list[Rounding] = []
        self._measured: list[ir.Value] = []
        self._peaks: list[dict[ir.Value, float]] = []
        self._sketches: list[Tensors] = []

    def instrument(self, model: ir.Model) -> None:
        self._peaks, self._sketches = [], []
        self._roundings = simulate(model, self._tf32)
        probes = Probes(model)
        self._measured = probes.add_peaks(rounding.before for rounding in self._roundings)
        probes.add_sketches(rounding.after for rounding in self._roundings)

    def record(self, outputs: Tensors) -> Tensors:
        peaks = outputs[PEAKS].tolist() if self._measured else []
        self._peaks.append(dict(zip(self._measured, peaks, strict=True)))
        self._sketches.append({n: a for n, a in outputs.items() if n.startswith(SKETCH)})
        return outputs

    def ruined_tensors(
        self,
        reopen: Callable[..., Session],
        samples: Sequence[Tensors],
        reordered: Collection[str] = (),
    ) -> list[RuinedTensor]:
        """In the order of the graph. All but the first may be its consequences.

        The `reordered` tensors follow a selection, so only their range can be judged.
        """
        exact: list[Tensors] = []
        if self._sketches and self._sketches[0]:
            with contextlib.suppress(WorkerError):
                session = reopen(edit=self._instrument_exact)
                exact += map(session.run, samples[: min(_SAMPLES_COMPARED, len(self._sketches))])
                session.discard()
        found = (
            self._ruined(r, [] if r.after.name in reordered else exact) for r in self._roundings
        )
        return [ruined for ruined in found if ruined is not None]

    def _instrument_exact(self, model: ir.Model) -> None:
        widen(model)
        names = {rounding.after.name for rounding in self._roundings}
        Probes(model).add_sketches([v for v in all_values(model.graph) if v.name in names])

    def _ruined(self, rounding: Rounding, exact: list[Tensors]) -> RuinedTensor | None:
        name, node = rounding.after.name or "", label(rounding.node)
        peaks = [sample.get(rounding.before, math.nan) for sample in self._peaks]
        peak = max(filter(math.isfinite, peaks), default=0)
        is_fp16 = rounding.dtype == ir.DataType.FLOAT16
        if is_fp16 and peak >= _FP16_OVERFLOW:
            return RuinedTensor(name, node, Harm.OVERFLOW, f"it reaches {peak:.3g}")
        if is_fp16 and 0 < peak < _FP16_SMALLEST_NORMAL / 256:
            return RuinedTensor(name, node, Harm.UNDERFLOW, f"it stays below {peak:.2g}")
        for want, got, peak in zip(exact, self._sketches, peaks, strict=False):
            if SKETCH + name not in want:
                continue
            error, size = _sketch_error(want[SKETCH + name], got[SKETCH + name], peak)
            if error > _RUINOUS_ERROR[rounding.dtype]:
                if is_fp16 and size < _FP16_SMALLEST_NORMAL:
                    return RuinedTensor(
                        name, node, Harm.UNDERFLOW, f"error {error:.2g} at {size:.2g}"
                    )
                return RuinedTensor(name, node, Harm.LOST_DIGITS, f"error {error:.2g}")
        return None


def _sketch_error(want: Array, got: Array, peak: float) -> tuple[float, float]:
    """The relative L2 error, and the root mean square of the exact elements."""
    finite = np.isfinite(want)
    if want.shape != got.shape or not want[finite].any():
        return 0, 0
    want, got = want[finite].astype(float), got[finite].astype(float)
    length = float(np.linalg.norm(want))
    scale = max(length, _NEGLIGIBLE * peak if math.isfinite(peak) else 0)
    gap = float(np.linalg.norm(got - want)) if np.isfinite(got).all() else math.inf
    return gap / scale, length / math.sqrt(want.size)
