"""Tries variations on the original, and keeps those that it accepts."""

import time
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import chain, islice

import numpy as np
import onnx_ir as ir

from onnxfix.runtime.cpu import Session
from onnxfix.runtime.inputs.samples import Feeds, Tensors
from onnxfix.runtime.worker import WorkerError
from onnxfix.verification.compare import uninformative_outputs
from onnxfix.verification.original.branch_coverage import Branch, BranchCoverage
from onnxfix.verification.original.dependence import data_outputs, is_saturated, responsiveness
from onnxfix.verification.original.variations import Variation, Varier

_SECONDS = 30
_BYTES = 1 << 30
_MOST_TRIES_FOR_BRANCHES = 256
# A changed input may keep a loop going, so a variation gets only so much longer than a sample.
_PATIENCE = 20
_LEAST_DEADLINE = 10
_BRANCHES_NAMED = 4
_MOST_BOUNDARIES = 12
_LOUD = 16

VarierOf = Callable[[Variation], Varier]


class Exploration:
    """`slowest` is the most seconds that a sample took."""

    def __init__(
        self, model: ir.Model, samples: Sequence[Feeds], expected: Sequence[Tensors], slowest: float
    ) -> None:
        self._model, self._samples, self._expected = model, samples, expected
        self._deadline = max(_LEAST_DEADLINE, _PATIENCE * slowest)
        self._seconds = self._bytes = 0.0
        self._tried = set(map(_fingerprint, samples))
        self._base = Variation("", samples[0], expected=expected[0])
        self._for_branches: list[Variation] = []
        self._thresholds: list[float] = []
        self.variations: list[Variation] = []
        self.promoted: list[Variation] = []
        """Those within the profile that show what no sample does. They join the samples."""
        self.unresponsive: list[str] = []
        self.notes: list[str] = []

    def choose_base(self, session: Session, varier: VarierOf) -> None:
        """The input that the others are variations of. Call it first."""
        self._keep(session, varier(self._base).widened(self._samples[-1]))
        self._base = next(iter(self.variations), self._base)
        saturated = [name for name, array in self._base.expected.items() if is_saturated(array)]
        for quiet in varier(self._base).quieter() if saturated else ():
            self._keep(session, [quiet])
            results = [quiet.expected[name] for name in saturated if name in quiet.expected]
            if any(array.any() and not is_saturated(array) for array in results):
                self._base = quiet
                self.promoted.append(quiet)
                break

    def cover_branches(
        self, model: ir.Model, open_session: Callable[..., Session], varier: VarierOf | None
    ) -> None:
        """Look for inputs that take the branches which the samples miss, and name the rest."""
        coverage = BranchCoverage(model)
        if not coverage.branches:
            return
        try:
            session = open_session(edit=coverage.instrument)
            taken = set().union(*(coverage.taken(session.run(feeds)) for feeds in self._samples))
        except WorkerError:
            self.notes.append("It is not known which branches of the model's Ifs ran.")
            return
        self._thresholds += [t for t in coverage.conditions(coverage.branches)[0] if t > 2]
        missed = [branch for branch in coverage.branches if branch not in taken]
        resized: list[Branch] = []
        when_empty: set[Branch] = set()
        candidates = self._towards(missed, coverage, varier) if varier else iter(())
        for variation in islice(candidates, _MOST_TRIES_FOR_BRANCHES):
            outputs = self._run(session, variation)
            taken = set() if outputs is None else coverage.taken(outputs)
            if variation.is_empty:  # it has nothing to compute, so the search goes on
                when_empty |= taken
            elif new := [branch for branch in missed if branch in taken]:
                self._for_branches.append(variation)
                missed[:] = (branch for branch in missed if branch not in taken)
                resized += new if variation.is_resized else []
        session.discard()
        never = [branch for branch in missed if branch not in when_empty]
        self._name("These never ran, so they were not compared", never)
        self._name("These ran only on an empty input", [b for b in missed if b in when_empty])
        self._name("These ran only on the CPU, at sizes outside the engine's profile", resized)

    def vary(self, session: Session, varier_of: VarierOf) -> None:
        varier = varier_of(self._base)
        self._keep(session, self._for_branches, is_optional=False)
        self.promoted += [v for v in self._for_branches if v.expected and not v.is_resized]
        typical = len(self.variations) + 1  # the first standard variation is like a sample
        self._keep(session, varier.standard())
        self._keep(session, islice(varier.sizes_near(self._thresholds), _MOST_BOUNDARIES))
        names = data_outputs(self._model, self._base.expected)
        if any(self._most_telling(name)[0] < 2 for name in names):
            self._keep(session, varier.far_scales())
        blank = uninformative_outputs(list(self._expected))
        for name in names:
            response, variation = self._most_telling(name)
            shown = [*self.promoted, *([] if name in blank else self.variations[:typical])]
            if response == 0:
                self.unresponsive.append(name)
            elif variation and variation not in shown:
                self.promoted.append(variation)
        self.variations = [v for v in self.variations if v not in self.promoted]

    def demote_loud(self, even_for_branches: bool) -> None:
        """Inputs far above unit size overflow FP16, and magnify the rounding of TF32. So an engine
        is judged on them only if no output responds to any other. Call it last."""
        needed = [] if even_for_branches else self._for_branches
        loud = [v for v in self.promoted if v.scale > _LOUD and v not in needed]
        telling = map(self._most_telling, data_outputs(self._model, self._base.expected))
        if loud and any(n == 2 and (v is None or v.scale <= _LOUD) for n, v in telling):
            self.promoted = [variation for variation in self.promoted if variation not in loud]
            self.variations += loud
            self.notes.append(
                f"What shows only with {loud[0].change} was compared only in FP32, on the CPU."
            )

    def keep_first(self, session: Session, variations: Iterable[Variation]) -> None:
        """The first that the original accepts, unless that is kept already."""
        for variation in variations:
            self._keep(session, [variation], is_optional=False)
            if any(_shapes(kept.feeds) == _shapes(variation.feeds) for kept in self.variations):
                return

    def _towards(
        self, missed: list[Branch], coverage: BranchCoverage, varier: VarierOf
    ) -> Iterator[Variation]:
        """An input that takes a new branch is varied in turn, to reach the Ifs inside it."""
        bases, done = [self._base, Variation("", self._samples[-1])], 0
        for base in bases:
            varied = varier(base)
            for variation in chain(varied.standard(), varied.around(*coverage.conditions(missed))):
                if not missed or self._seconds > _SECONDS / 3:
                    return
                yield variation
            bases += self._for_branches[done:]
            done = len(self._for_branches)

    def _keep(
        self, session: Session, variations: Iterable[Variation], is_optional: bool = True
    ) -> None:
        for variation in variations:
            if (fingerprint := _fingerprint(variation.feeds)) in self._tried:
                continue
            if is_optional and (self._seconds > _SECONDS or self._bytes > _BYTES):
                self.notes.append("The model is large, so fewer generated inputs were compared.")
                return
            self._tried.add(fingerprint)
            if (outputs := self._run(session, variation)) is not None:
                variation.expected = outputs
                self.variations.append(variation)
                self._bytes += sum(a.nbytes for a in (*variation.feeds.values(), *outputs.values()))

    def _run(self, session: Session, variation: Variation) -> Tensors | None:
        """None if the original refuses the input, or gives a NaN or an overflow for it alone."""
        variation.is_resized = not _lies_within(variation.feeds, self._samples)
        started = time.monotonic()
        try:
            outputs = session.run(variation.feeds, self._deadline)
        except WorkerError:
            return None
        finally:
            self._seconds += time.monotonic() - started
        is_lost = partial(_has_lost_values, overflow=variation.is_scaled)
        spoilt = (name for name, array in outputs.items() if is_lost(array))
        is_usual = (any(n in s and is_lost(s[n]) for s in self._expected) for n in spoilt)
        return outputs if all(is_usual) else None

    def _most_telling(self, name: str) -> tuple[int, Variation | None]:
        """How well an output responds, and the first variation to show that if no sample does.

        It is -1 if no other input of the same shapes ran.
        """
        first, shapes = self._base.expected[name], _shapes(self._base.feeds)
        options: list[tuple[Feeds, Tensors, Variation | None]] = [
            *((f, e, None) for f, e in zip(self._samples, self._expected, strict=True)),
            *((v.feeds, v.expected, v) for v in self.variations),
        ]
        best: tuple[int, Variation | None] = (-1, None)
        for feeds, outputs, variation in options:
            if best[0] < 2 and feeds is not self._base.feeds and _shapes(feeds) == shapes:
                found = responsiveness(first, outputs.get(name))
                best = (found, variation) if found > best[0] else best
        return best

    def _name(self, claim: str, branches: list[Branch]) -> None:
        if branches:
            more = len(branches) - _BRANCHES_NAMED
            named = ", ".join(map(str, branches[:_BRANCHES_NAMED]))
            self.notes.append(f"{claim}: {named}{f' and {more} more' if more > 0 else ''}.")


def _shapes(feeds: Feeds) -> list[tuple[int, ...]]:
    return [feeds[name].shape for name in sorted(feeds)]


def _lies_within(feeds: Feeds, samples: Sequence[Feeds]) -> bool:
    return all(
        min(sizes) <= size <= max(sizes)
        for name, array in feeds.items()
        for size, *sizes in zip(array.shape, *(s[name].shape for s in samples), strict=True)
    )


def _fingerprint(feeds: Feeds) -> tuple[object, ...]:
    return tuple((feeds[name].shape, zlib.crc32(feeds[name].tobytes())) for name in sorted(feeds))


def _has_lost_values(array: np.ndarray, overflow: bool) -> bool:
    if array.dtype.kind != "f":
        return False
    return not np.isfinite(array).all() if overflow else bool(np.isnan(array).any())
