"""Measures how far one model's outputs are from another's."""

import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from onnxfix.graph import Array
from onnxfix.runtime.inputs.samples import Tensors
from onnxfix.runtime.model_file import ModelFile
from onnxfix.settings import Settings

EXACT = 1e-4
"""The relative L2 error that reordering float32 arithmetic stays within."""

# One element may be this many tolerances off, relative to the largest. The L2 error alone would
# overlook a few wrong elements among millions.
_PEAK_FACTOR = 10
# A measured noise predicts the size of an error, not its value, so it is allowed a few times.
NOISE_FACTOR = 4
# Masks hold -3.4e38 where another form of the same model has an infinity.
EFFECTIVELY_INFINITE = 1e30
# Masks such as -1e4 would swamp the norm. They start here, some empty octaves above the rest.
SMALLEST_MASK = 2.0**13
_OCTAVES_APART = 4


@dataclass(frozen=True)
class Tolerance:
    """The error that each output may have."""

    general: float
    outputs: Mapping[str, float] = field(default_factory=dict)

    def of(self, output: str) -> float:
        return self.outputs.get(output) or self.outputs.get(container_of(output), self.general)

    def at_least(self, error: float) -> "Tolerance":
        widened = {name: max(allowed, error) for name, allowed in self.outputs.items()}
        return Tolerance(max(self.general, error), widened)

    def share(self, found: Iterable["Difference"]) -> float:
        """The largest part of its tolerance that any output uses."""
        return max((gap.error / self.of(gap.output) for gap in found), default=0)


@dataclass(frozen=True)
class Difference:
    output: str = ""
    error: float = 0.0
    """Relative L2 error; for integers and booleans, the share of elements that differ."""
    peak: float = 0.0
    """The largest difference, relative to the largest expected magnitude."""
    problem: str | None = None
    """A difference that no tolerance covers, such as another shape."""
    discrete: bool = False
    sample: int = 0
    apart: "SetApart | None" = None
    """The elements that the other fields leave out."""
    read_by: str | None = None
    """For a tensor that a selection is made on, the operator."""

    def exceeds(self, tolerance: float | Tolerance, noise: "Difference | None" = None) -> bool:
        if isinstance(tolerance, Tolerance):
            tolerance = tolerance.of(self.output)
        error, peak = (noise.error, noise.peak) if noise else (0, 0)
        if self.problem is not None or self.error > max(tolerance, NOISE_FACTOR * error):
            return True
        # Rounding may flip a tie in an index, but reordered float32 arithmetic must not.
        if tolerance > EXACT:
            return False
        if self.discrete:
            return self.error > NOISE_FACTOR * error
        return self.peak > max(_PEAK_FACTOR * EXACT, NOISE_FACTOR * peak)

    def __str__(self) -> str:
        if self.read_by is not None:
            return f"before its {self.read_by}, tensor {self.description}"
        return f"output {self.description}"

    @property
    def description(self) -> str:
        """For any tensor, whether or not it is an output."""
        if self.problem is not None:
            return f"{self.output!r} {self.problem}"
        if self.discrete:
            return f"{self.output!r} differs in {100 * self.error:.3g}% of its elements"
        return f"{self.output!r} has error {self.error:.2g} (worst element {self.peak:.2g})"


@dataclass(frozen=True)
class SetApart:
    what: str
    gap: Difference


def tolerance_for(settings: Settings, *files: ModelFile) -> float:
    """The relative L2 error allowed where these models are run."""
    return settings.budget if any(file.reduced for file in files) else settings.tolerance or EXACT


def difference(name: str, expected: Array, actual: Array | None) -> Difference:
    if actual is None:
        return Difference(name, math.inf, problem="is missing")
    if expected.shape != actual.shape:
        shapes = f"has shape {list(actual.shape)}, not {list(expected.shape)}"
        return Difference(name, math.inf, problem=shapes)
    if expected.dtype.kind != "f" or actual.dtype.kind in "OU":
        return Difference(
            name, float(np.mean(expected != actual)) if actual.size else 0, discrete=True
        )
    want, got = expected.astype(np.float64).ravel(), actual.astype(np.float64).ravel()
    finite = np.isfinite(want) & np.isfinite(got)
    if not finite.all():
        odd_want, odd_got = _saturated(want[~finite]), _saturated(got[~finite])
        if (np.abs(odd_want) < EFFECTIVELY_INFINITE).any():
            problem = "has NaN or infinity where the original has none"
            return Difference(name, math.inf, problem=problem)
        if not np.array_equal(odd_want, odd_got, equal_nan=True):
            problem = "differs where the original is NaN or infinite"
            return Difference(name, math.inf, problem=problem)
        want, got = want[finite], got[finite]
    errors, peaks = zip(*(_errors(want[part], got[part]) for part in _tiers(want)), strict=True)
    return Difference(name, max(errors), max(peaks))


def differences(
    expected: Iterable[Tensors], actual: Iterable[Tensors], containers: Collection[str] = ()
) -> list[Difference]:
    """One for each output of each sample, and for each surplus element of the `containers`."""
    found: list[Difference] = []
    for sample, (want, got) in enumerate(zip(expected, actual, strict=True)):
        gaps = [difference(name, array, got.get(name)) for name, array in want.items()]
        found += (replace(gap, sample=sample) for gap in (*gaps, *surplus(want, got, containers)))
    return found


def surplus(expected: Tensors, actual: Tensors, containers: Collection[str]) -> list[Difference]:
    return [
        Difference(name, math.inf, problem="is an element that the original lacks")
        for name in actual
        if name not in expected and (name in containers or container_of(name) in containers)
    ]


def container_of(name: str) -> str:
    """The sequence that an output such as `y_0` would be an element of."""
    stem, _, position = name.rpartition("_")
    return stem if position.isdigit() else name


def renamed(outputs: Tensors, names: Mapping[str, str]) -> Tensors:
    def original(name: str) -> str:
        stem = name if name in names else container_of(name)
        return names.get(stem, stem) + name[len(stem) :]

    return {original(name): array for name, array in outputs.items()}


def worst(found: Iterable[Difference]) -> Difference:
    return max(found, key=lambda item: (item.error, item.peak), default=Difference())


def worst_of_samples(
    expected: Sequence[Tensors], actual: Sequence[Tensors]
) -> tuple[int, Difference]:
    gaps = [worst(differences([want], [got])) for want, got in zip(expected, actual, strict=True)]
    number = int(np.argmax([gap.error for gap in gaps]))
    return number, gaps[number]


def uninformative_outputs(expected: list[Tensors]) -> list[str]:
    """The outputs that are empty, zero or not finite throughout, which any model would match."""
    names = dict.fromkeys(name for sample in expected for name in sample)
    return [n for n in names if not any(_informs(s[n]) for s in expected if n in s)]


def _tiers(want: Array) -> list[Array | slice]:
    """The ordinary elements, and each group of far larger ones, to be compared apart."""
    if np.abs(want).max(initial=0) < SMALLEST_MASK:
        return [slice(None)]
    octaves = np.maximum(np.frexp(want)[1], 0)
    used = np.flatnonzero(np.bincount(octaves))
    starts = used[1:][(np.diff(used) > _OCTAVES_APART) & (used[1:] > math.log2(SMALLEST_MASK))]
    tiers = np.searchsorted(starts, octaves, side="right")
    return [tiers == tier for tier in range(len(starts) + 1)]


def _errors(want: Array, got: Array) -> tuple[float, float]:
    """The L2 error and the largest one. Against zeros they are absolute."""
    largest = float(np.abs(want).max(initial=0)) or 1.0
    with np.errstate(over="ignore"):
        want = want / largest
        gap = np.abs(got / largest - want)
        norm = float(np.linalg.norm(want)) or 1.0
        return float(np.linalg.norm(gap)) / norm, float(gap.max(initial=0))


def _saturated(array: Array) -> Array:
    return np.clip(array, -EFFECTIVELY_INFINITE, EFFECTIVELY_INFINITE)


def _informs(array: Array) -> bool:
    return bool(
        np.any(array[np.isfinite(array)] if array.dtype.kind == "f" else array.astype(bool))
    )
