"""Finds the tensors that reduced precision damages, whether or not the outputs show it."""

import contextlib
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
import onnx_ir as ir

from onnxfix.graph.constants import Array
from onnxfix.graph.nodes import all_values, label
from onnxfix.verification.child import WorkerError
from onnxfix.verification.compare import Tensors
from onnxfix.verification.probes import PEAKS, SKETCH, Probes
from onnxfix.verification.reference import Session
from onnxfix.verification.rounding import Rounding, simulate, widen

_FP16_OVERFLOW = 65520.0
_FP16_SMALLEST_NORMAL = 2.0**-14
_RUINOUS_ERROR = {ir.DataType.FLOAT16: 0.1, ir.DataType.BFLOAT16: 0.3}
# A sketch of a sparse tensor may hold nothing but its negligible elements.
_NEGLIGIBLE = 0.05
_SAMPLES_COMPARED = 4


@dataclass(frozen=True)
class Trouble:
    tensor: str
    node: str
    kind: Literal["overflows", "underflows", "loses its digits"]
    evidence: str

    def __str__(self) -> str:
        return f"tensor {self.tensor!r} of node {self.node!r} {self.kind} ({self.evidence})"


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

    def troubles(self, reopen: Callable[..., Session], samples: Sequence[Tensors]) -> list[Trouble]:
        """In the order of the graph. All but the first may be its consequences."""
        exact: list[Tensors] = []
        if self._sketches and self._sketches[0]:
            with contextlib.suppress(WorkerError):
                session = reopen(edit=self._instrument_exact)
                exact += map(session.run, samples[: min(_SAMPLES_COMPARED, len(self._sketches))])
                session.discard()
        found = (self._trouble(rounding, exact) for rounding in self._roundings)
        return [trouble for trouble in found if trouble is not None]

    def _instrument_exact(self, model: ir.Model) -> None:
        widen(model)
        names = {rounding.after.name for rounding in self._roundings}
        Probes(model).add_sketches([v for v in all_values(model.graph) if v.name in names])

    def _trouble(self, rounding: Rounding, exact: list[Tensors]) -> Trouble | None:
        name, node = rounding.after.name or "", label(rounding.node)
        peaks = [sample.get(rounding.before, math.nan) for sample in self._peaks]
        peak = max(filter(math.isfinite, peaks), default=0)
        is_fp16 = rounding.dtype == ir.DataType.FLOAT16
        if is_fp16 and peak >= _FP16_OVERFLOW:
            return Trouble(name, node, "overflows", f"it reaches {peak:.3g}")
        if is_fp16 and 0 < peak < _FP16_SMALLEST_NORMAL / 256:
            return Trouble(name, node, "underflows", f"it stays below {peak:.2g}")
        for want, got, peak in zip(exact, self._sketches, peaks, strict=False):
            if SKETCH + name not in want:
                continue
            error, size = _sketch_error(want[SKETCH + name], got[SKETCH + name], peak)
            if error > _RUINOUS_ERROR[rounding.dtype]:
                if is_fp16 and size < _FP16_SMALLEST_NORMAL:
                    return Trouble(name, node, "underflows", f"error {error:.2g} at {size:.2g}")
                return Trouble(name, node, "loses its digits", f"error {error:.2g}")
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
