"""Compares an engine's tensors with onnxruntime's, allowing for honest rounding."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial

import numpy as np
import onnx_ir as ir

from onnxfix.diagnosis.pieces import expose
from onnxfix.diagnosis.sampled_model import SampledModel
from onnxfix.graph import Array
from onnxfix.graph.io.load import load
from onnxfix.rewrite import Context
from onnxfix.rewrite.discovery import select_rules
from onnxfix.rewrite.runner import run_rules
from onnxfix.runtime.inputs.samples import Tensors
from onnxfix.runtime.simulation.rounding import (
    TF32_BITS,
    has_reduced_precision,
    round_operands,
    simulate,
)
from onnxfix.settings import Settings
from onnxfix.verification.compare import NOISE_FACTOR, Difference, difference, differences, worst
from onnxfix.verification.engine_run import REPEATS
from onnxfix.verification.grading import GROSS_ERROR
from onnxfix.verification.selections.rows import bulk

TELLING_RATIO = 1.5
"""A right FP32 engine's error mostly stays under this many times that of simulated TF32."""
_CLEAR_FALL = 3
_AS_PREDICTED = 1.1
_ENOUGH_NUMBERS = 100
_RUNS_IF_UNSTEADY = 12


@dataclass(frozen=True)
class Measurement:
    """One tensor, at its worst over the samples."""

    gap: Difference
    expected: list[Array]
    actual: list[Array | None]
    differs: bool
    """It is outside the tolerance."""
    noise: float = 0.0
    """The error that rounding alone gives. Measured only if it differs."""
    wrong: bool = False
    """It differs by more than rounding accounts for."""
    is_reordered: bool = False
    """Rounding moves its rows, so `gap` is that of its numbers in any order."""


def measure(
    sampled: SampledModel,
    probes: Sequence[str] = (),
    barrier: str | None = None,
    is_built: bool = False,
) -> dict[str, Measurement]:
    """Build and run an engine with `probes` as further outputs. They come in its own order.

    With `is_built`, the last engine is that one, and only runs again.
    """
    names = [*sampled.outputs, *probes]
    exact = cache(partial(sampled.on_cpu, names))
    rounded = cache(partial(sampled.on_cpu, names, partial(_as_an_engine_rounds, sampled.tf32)))
    if not is_built:
        model = _changed(sampled, probes, barrier, exact)
        # With probes a fault is being traced, and some tensor is sure to differ.
        sampled.build(model, meanwhile=lambda: (exact(), probes and rounded()))
    expected = exact()
    actual = _worst_runs(sampled, expected)
    measured = {}
    for name in (name for name in {**actual[0], **expected[0]} if name in expected[0]):
        want, got = [s[name] for s in expected], [s.get(name) for s in actual]
        gaps = [difference(name, *pair) for pair in zip(want, got, strict=True)]
        differs = any(gap.exceeds(sampled.tolerance) for gap in gaps)
        tensor = Measurement(worst(gaps), want, got, differs)
        is_strict = sampled.is_scrutinised and name in sampled.outputs
        factor = TELLING_RATIO if is_strict else NOISE_FACTOR
        measured[name] = _against_noise(tensor, rounded(), factor) if differs else tensor
    return measured


def varies(sampled: SampledModel) -> bool:
    """Whether runs of the last engine differ from each other by more than the tolerance."""
    first = sampled.on_gpu()
    gaps = (gap for _ in range(REPEATS) for gap in differences(first, sampled.on_gpu()))
    return any(gap.exceeds(sampled.tolerance) for gap in gaps)


def has_gone(before: Measurement, now: Measurement) -> bool:
    """An error that merely dips under the tolerance has not gone."""
    floor = max(before.gap.error / _CLEAR_FALL, _AS_PREDICTED * now.noise)
    return not now.wrong and (before.is_reordered or now.gap.error < floor)


def _worst_runs(sampled: SampledModel, expected: list[Tensors]) -> list[Tensors]:
    """For each sample, the run whose tensors are furthest off. A selection may be far off in all
    of them, so the errors are summed."""

    def distance(want: Tensors, got: Tensors) -> float:
        return sum(min(difference(name, want[name], got.get(name)).error, 1) for name in want)

    kept = sampled.on_gpu()
    for _ in range(0 if sampled.is_steady else _RUNS_IF_UNSTEADY - 1):
        runs = zip(expected, kept, sampled.on_gpu(), strict=True)
        kept = [max(old, new, key=partial(distance, want)) for want, old, new in runs]
    return kept


def _changed(
    sampled: SampledModel,
    probes: Sequence[str],
    barrier: str | None,
    exact: Callable[[], list[Tensors]],
) -> ir.Model:
    """A copy with the probes and the barrier. `exact` gives the types that inference does not."""
    model = load(sampled.file.path)
    if barrier is not None:
        settings = Settings(select=("barrier",), barrier=(barrier,))
        context = Context(model, sampled.runtime.target, settings)
        model = run_rules(context, select_rules(settings)).model
    expose(model, probes)
    for value in model.graph.outputs:
        if value.type is None and value.name in exact()[0]:
            value.dtype = ir.DataType.from_numpy(exact()[0][value.name or ""].dtype)
    return model


def _as_an_engine_rounds(tf32: bool, model: ir.Model) -> None:
    if has_reduced_precision(model):
        simulate(model, tf32=True, is_cleared=not tf32)
    else:
        round_operands(model, TF32_BITS, is_cleared=not tf32)


def _against_noise(tensor: Measurement, rounded: Sequence[Tensors], factor: float) -> Measurement:
    name, pairs = tensor.gap.output, zip(tensor.expected, rounded, strict=True)
    noise = worst(difference(name, want, sample.get(name)) for want, sample in pairs)
    explained = noise.problem or tensor.gap.error <= factor * noise.error
    if explained and noise.error > GROSS_ERROR and tensor.expected[0].dtype.kind == "f":
        # Rounding reorders what follows a selection, but leaves the bulk of its numbers.
        own = _in_any_order(name, tensor.expected, tensor.actual)
        usual = _in_any_order(name, tensor.expected, [sample.get(name) for sample in rounded])
        if own.error > max(GROSS_ERROR, factor * usual.error):
            return replace(tensor, gap=own, noise=usual.error, wrong=True, is_reordered=True)
    return replace(tensor, noise=noise.error, wrong=not explained)


def _in_any_order(name: str, expected: list[Array], actual: list[Array | None]) -> Difference:
    pairs = ((want, got) for want, got in zip(expected, actual, strict=True) if got is not None)
    return worst(
        difference(name, *map(bulk, pair))
        for pair in pairs
        if all(side.size >= _ENOUGH_NUMBERS and np.isfinite(side).all() for side in pair)
    )
