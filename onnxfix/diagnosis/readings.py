"""Compares an engine's tensors with onnxruntime's, allowing for honest rounding."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import onnx_ir as ir

from onnxfix.diagnosis.bench import Bench, Specimen
from onnxfix.diagnosis.pieces import expose
from onnxfix.graph.constants import Array
from onnxfix.graph.load import load
from onnxfix.rewrite import Context
from onnxfix.rewrite.discovery import select_rules
from onnxfix.rewrite.engine import run_rules
from onnxfix.settings import Settings
from onnxfix.verification.compare import NOISE_FACTOR, Difference, difference, worst
from onnxfix.verification.rounding import TF32_BITS, has_reduced_precision, round_operands, simulate


@dataclass(frozen=True)
class Reading:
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


def read(
    bench: Bench,
    specimen: Specimen,
    probes: Sequence[str] = (),
    barrier: str | None = None,
    tf32: bool = True,
) -> dict[str, Reading]:
    """Build and run an engine with `probes` as further outputs. They come in its own order."""
    expected = bench.on_cpu(specimen, [*specimen.outputs, *probes])
    model = load(specimen.subject.path)
    if barrier is not None:
        settings = Settings(select=("barrier",), barrier=(barrier,))
        model = run_rules(Context(model, bench.target, settings), select_rules(settings)).model
    expose(model, probes)
    for value in model.graph.outputs:
        if value.type is None and value.name in expected[0]:
            value.dtype = ir.DataType.from_numpy(expected[0][value.name or ""].dtype)
    bench.engine.build(model, specimen.profile, tf32)
    actual = [bench.engine.run(feeds) for feeds in specimen.samples]
    readings = {}
    for name in (name for name in {**actual[0], **expected[0]} if name in expected[0]):
        want, got = [s[name] for s in expected], [s.get(name) for s in actual]
        gaps = [difference(name, *pair) for pair in zip(want, got, strict=True)]
        differs = any(gap.exceeds(bench.tolerance(specimen)) for gap in gaps)
        readings[name] = Reading(worst(gaps), want, got, differs)
    return readings | _against_noise(bench, specimen, readings)


def _as_an_engine_rounds(model: ir.Model) -> None:
    if has_reduced_precision(model):
        simulate(model, tf32=True)
    else:
        round_operands(model, TF32_BITS)


def _against_noise(
    bench: Bench, specimen: Specimen, readings: dict[str, Reading]
) -> dict[str, Reading]:
    differing = {name: reading for name, reading in readings.items() if reading.differs}
    if not differing:
        return {}
    rounded = bench.on_cpu(specimen, differing, _as_an_engine_rounds)
    graded = {}
    for name, reading in differing.items():
        pairs = zip(reading.expected, rounded, strict=True)
        noise = worst(difference(name, want, sample.get(name)) for want, sample in pairs)
        explained = noise.problem or reading.gap.error <= NOISE_FACTOR * noise.error
        graded[name] = replace(reading, noise=noise.error, wrong=not explained)
    return graded
