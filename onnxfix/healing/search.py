"""Goes from fault to fault, and tries the cures of each until the engine shows no more."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field, replace
from itertools import groupby

import onnx_ir as ir

from onnxfix.diagnosis.engine.measurements import has_gone
from onnxfix.diagnosis.sampled_model import SampledModel
from onnxfix.errors import Declined
from onnxfix.graph import all_values, label, operator
from onnxfix.graph.io.load import load
from onnxfix.healing.cures import Cure
from onnxfix.healing.faults import Fault, Symptom, examine, is_sound, locate, summary, suspected
from onnxfix.healing.options import Treatment, blankets, listed, repeated
from onnxfix.progress import announce
from onnxfix.runtime.model_file import ModelFile
from onnxfix.runtime.tensorrt.client import OutOfTime
from onnxfix.runtime.tensorrt.failures import EngineFailure
from onnxfix.runtime.worker import WorkerError
from onnxfix.verification.compare import EXACT

_MOST_FAULTS = 12
_PRUNING_BUILDS = 8
# A cure is needed if the error grows by more without it.
_SLIGHTLY_WORSE = 1.2

Curing = Callable[[ir.Model, Sequence[Cure]], ir.Model]
"""Returns a cured copy, or raises `Declined`."""


@dataclass(frozen=True)
class Part:
    """Cures that are kept or dropped together."""

    fault: Fault
    cures: Treatment


@dataclass
class Progress:
    parts: list[Part] = field(default_factory=list)
    fault: Fault | None = None
    """The one that nothing has cured."""
    tried: list[Treatment] = field(default_factory=list)
    """What did not cure it."""
    is_out_of_time: bool = False
    milliseconds: float | None = None
    """What the engine took before any cure."""

    @property
    def cures(self) -> Treatment:
        return _cures(self.parts)

    @property
    def cured(self) -> list[tuple[Fault, Treatment]]:
        return [(fault, _cures(own)) for fault, own in groupby(self.parts, lambda p: p.fault)]


@dataclass(frozen=True)
class _State:
    parts: list[Part]
    sampled: SampledModel
    symptom: Symptom


class CureSearch:
    """Every cure is applied to `model`, which `sampled` holds as a file, so that all replay.

    A fault that one layer has, its twins mostly have too, and one of them can mask the cure of
    another. So a cure goes to all of them at once, and what is not needed is dropped at the end.
    """

    def __init__(self, model: ir.Model, sampled: SampledModel, curing: Curing, runs: bool) -> None:
        self._model, self._sampled, self._curing, self._runs = model, sampled, curing, runs
        self._file = ExitStack()

    def run(self, failure: EngineFailure | None, probes: tuple[str, ...]) -> Progress:
        """`failure` is that of the model as it is, so that it need not be built again. `probes`
        may be wrong where the outputs show nothing."""
        progress = Progress()
        with self._file, suppress(WorkerError):
            try:
                self._search(progress, failure or self._first_look(probes))
            except OutOfTime:
                progress.is_out_of_time = True
        return progress

    def _first_look(self, probes: tuple[str, ...]) -> Symptom:
        symptom = examine(self._sampled, self._runs, probes)
        is_upset = probes and isinstance(symptom, EngineFailure)
        return examine(self._sampled, self._runs) if is_upset else symptom

    def _search(self, progress: Progress, symptom: Symptom) -> None:
        state = _State([], self._sampled, symptom)
        if state.symptom and not isinstance(state.symptom, EngineFailure):
            progress.milliseconds = self._sampled.milliseconds()
        if (guess := suspected(state.sampled, symptom)) is not None:
            state = self._treat(state, guess, []) or state
            progress.parts = state.parts
        while not is_sound(state.symptom):
            progress.fault, progress.tried = (fault := locate(state.sampled, state.symptom)), []
            self._sampled.runtime.tensorrt.check_time()
            if fault is None or len(progress.cured) == _MOST_FAULTS:
                return
            announce(f"at {operator(fault.node)} node {label(fault.node)!r}, {fault.description}")
            if (better := self._treat(state, fault, progress.tried)) is None:
                return
            progress.parts, progress.fault, state = better.parts, None, better
        self._prune(progress, state)

    def _treat(self, state: _State, fault: Fault, tried: list[Treatment]) -> _State | None:
        for treatments in self._options(state.sampled, fault, tried):
            parts = [Part(fault, treatment) for treatment in treatments if treatment]
            announce(f"trying {listed(_cures(parts))}")
            with ExitStack() as file:
                found = self._with(file, [*state.parts, *parts], fault.probes)
                is_upset = found is None or (fault.wrong and isinstance(found.symptom, Exception))
                if is_upset and len(parts) > 1:
                    found = self._with(file, [*state.parts, parts[0]], fault.probes)
                if found is not None and _is_cured(fault, state.symptom, found.symptom):
                    self._file.close()
                    self._file.enter_context(file.pop_all())
                    return found
            tried.append(parts[0].cures)
        return None

    def _options(
        self, sampled: SampledModel, fault: Fault, tried: list[Treatment]
    ) -> Iterator[list[Treatment]]:
        """A failure shows on a few nodes, where a cure is tried far sooner than on the whole."""
        with ExitStack() as stack:
            nodes = dict.fromkeys(fault.failing)
            piece = stack.enter_context(sampled.piece(nodes)) if nodes else None
            for treatment in fault.treatments:
                try:
                    changed = self._curing((piece or sampled).file.model, treatment)
                except Declined:
                    continue
                with ExitStack() as file:
                    symptom = examine(_staged(file, piece, changed), self._runs) if piece else {}
                if isinstance(symptom, EngineFailure):
                    tried.append(treatment)
                else:
                    yield [treatment, self._original_ones(repeated(sampled.graph, treatment))]
        if fault.wrong is None or fault.is_guess:
            return
        for blanket in blankets(sampled.graph, fault.wrong.gap.output):
            if parts := list(filter(None, map(self._original_ones, blanket))):
                yield parts

    def _original_ones(self, cures: Treatment) -> Treatment:
        """Leaves out those at tensors that other cures made."""
        names = {value.name for value in all_values(self._model.graph)}
        return tuple(cure for cure in cures if cure.tensor in names)

    def _prune(self, progress: Progress, state: _State) -> None:
        """Drops ever fewer parts at a time. No probe is set, since one might hide a fault."""
        allowed = max(EXACT, _SLIGHTLY_WORSE * _error(state))
        size, end = max(len(state.parts) // 3, 1), len(state.parts)
        for _ in range(_PRUNING_BUILDS):
            if end <= 0:
                size, end = size // 2, len(progress.parts)
            parts, start = progress.parts, max(end - size, 0)
            if size == 0 or len(parts) < 2:
                return
            rest, end = parts[:start] + parts[end:], start
            if start == 0 and all(part.fault is parts[0].fault for part in parts) and len(rest) < 2:
                continue  # the cure at the fault itself
            announce(f"trying without {listed(_cures(parts[start : start + size]))}")
            with ExitStack() as file:
                found = self._with(file, rest, ())
                if found is not None and is_sound(found.symptom) and _error(found) <= allowed:
                    progress.parts = rest

    def _with(self, file: ExitStack, parts: list[Part], probes: tuple[str, ...]) -> _State | None:
        try:
            sampled = _staged(file, self._sampled, self._curing(self._model, _cures(parts)))
        except Declined:
            return None
        symptom = examine(sampled, self._runs, probes)
        announce(f"then {summary(symptom)}")
        return _State(parts, sampled, symptom)


def _cures(parts: Iterable[Part]) -> Treatment:
    return tuple(dict.fromkeys(cure for part in parts for cure in part.cures))


def _staged(stack: ExitStack, like: SampledModel, model: ir.Model) -> SampledModel:
    path = stack.enter_context(like.runtime.staged(model)).path
    return replace(like, file=ModelFile(path, load(path)))


def _is_cured(fault: Fault, before: Symptom, now: Symptom) -> bool:
    """A failure was seen to go on its own nodes, so one of another kind is the next fault."""
    if isinstance(now, EngineFailure):
        return isinstance(before, EngineFailure) and now.kind != before.kind
    if fault.wrong is None:
        return True
    return (name := fault.wrong.gap.output) in now and has_gone(fault.wrong, now[name])


def _error(state: _State) -> float:
    """The largest in an output."""
    tensors = {} if isinstance(state.symptom, EngineFailure) else state.symptom
    return max((tensors[n].gap.error for n in state.sampled.outputs if n in tensors), default=0)
