"""Goes from fault to fault, and tries the cures of each until the engine shows no more."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field, replace

import onnx_ir as ir

from onnxfix.diagnosis.engine.measurements import has_gone
from onnxfix.diagnosis.sampled_model import SampledModel
from onnxfix.errors import Declined
from onnxfix.graph import label, operator
from onnxfix.graph.io.load import load
from onnxfix.healing.cures import Cure
from onnxfix.healing.faults import Fault, Symptom, examine, is_sound, locate, summary
from onnxfix.healing.options import Treatment, repeated
from onnxfix.progress import announce
from onnxfix.runtime.model_file import ModelFile
from onnxfix.runtime.tensorrt.client import OutOfTime
from onnxfix.runtime.tensorrt.failures import EngineFailure
from onnxfix.runtime.worker import WorkerError

_MOST_FAULTS = 12

Curing = Callable[[ir.Model, Sequence[Cure]], ir.Model]
"""Returns a cured copy, or raises `Declined`."""


@dataclass
class Progress:
    cured: list[tuple[Fault, Treatment]] = field(default_factory=list)
    fault: Fault | None = None
    """The one that nothing has cured."""
    tried: list[Treatment] = field(default_factory=list)
    """What did not cure it."""
    is_out_of_time: bool = False
    milliseconds: float | None = None
    """What the engine took before any cure."""

    @property
    def cures(self) -> list[Cure]:
        return [cure for _, treatment in self.cured for cure in treatment]


@dataclass(frozen=True)
class _State:
    cures: tuple[Cure, ...]
    sampled: SampledModel
    symptom: Symptom


class CureSearch:
    """Every cure is applied to `model`, which `sampled` holds as a file, so that all replay."""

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
        state = _State((), self._sampled, symptom)
        if state.symptom and not isinstance(state.symptom, EngineFailure):
            progress.milliseconds = self._sampled.milliseconds()
        while not is_sound(state.symptom):
            progress.fault, progress.tried = (fault := locate(state.sampled, state.symptom)), []
            self._sampled.runtime.tensorrt.check_time()
            if fault is None or len(progress.cured) == _MOST_FAULTS:
                return
            announce(f"at {operator(fault.node)} node {label(fault.node)!r}, {fault.description}")
            if (better := self._treat(state, fault, progress.tried)) is None:
                return
            progress.cured.append((fault, better.cures[len(state.cures) :]))
            progress.fault, state = None, better

    def _treat(self, state: _State, fault: Fault, tried: list[Treatment]) -> _State | None:
        for treatment in self._promising(state.sampled, fault, tried):
            elsewhere = repeated(state.sampled.graph, treatment)
            with ExitStack() as file:
                found = self._with(file, (*state.cures, *treatment), fault)
                if found is None or not _is_cured(fault, found.symptom):
                    continue
                if elsewhere and (
                    _fails_alike(found.symptom, state.symptom) or _is_wrong(found.symptom)
                ):
                    announce(f"trying the same in {len(elsewhere)} place(s) like it")
                    spread = self._with(file, (*found.cures, *elsewhere), fault)
                    found = spread if spread and _is_better(spread, found) else found
                if _fails_alike(found.symptom, state.symptom):
                    continue
                self._file.close()
                self._file.enter_context(file.pop_all())
                return found
        return None

    def _promising(
        self, sampled: SampledModel, fault: Fault, tried: list[Treatment]
    ) -> Iterator[Treatment]:
        """A failure shows on a few nodes, where a cure is tried far sooner than on the whole."""
        with ExitStack() as stack:
            nodes = dict.fromkeys(fault.failing)
            piece = stack.enter_context(sampled.piece(nodes)) if nodes else None
            for treatment in fault.treatments:
                try:
                    changed = self._curing((piece or sampled).file.model, treatment)
                except Declined:
                    continue
                announce(f"trying {', '.join(map(str, treatment))}")
                with ExitStack() as file:
                    symptom = examine(_staged(file, piece, changed), self._runs) if piece else {}
                if not isinstance(symptom, EngineFailure):
                    yield treatment
                tried.append(treatment)

    def _with(self, file: ExitStack, cures: tuple[Cure, ...], fault: Fault) -> _State | None:
        cures = tuple(dict.fromkeys(cures))
        try:
            sampled = _staged(file, self._sampled, self._curing(self._model, cures))
        except Declined:
            return None
        symptom = examine(sampled, self._runs, fault.probes)
        announce(f"with it, {summary(symptom)}")
        return _State(cures, sampled, symptom)


def _staged(stack: ExitStack, like: SampledModel, model: ir.Model) -> SampledModel:
    path = stack.enter_context(like.runtime.staged(model)).path
    return replace(like, file=ModelFile(path, load(path)))


def _is_cured(fault: Fault, symptom: Symptom) -> bool:
    """A failure was seen to go on its own nodes."""
    if fault.wrong is None:
        return True
    now = None if isinstance(symptom, EngineFailure) else symptom.get(fault.wrong.gap.output)
    return now is not None and has_gone(fault.wrong, now)


def _fails_alike(one: Symptom, other: Symptom) -> bool:
    if isinstance(one, EngineFailure) and isinstance(other, EngineFailure):
        return one.kind == other.kind
    return False


def _is_wrong(symptom: Symptom) -> bool:
    return not isinstance(symptom, EngineFailure) and not is_sound(symptom)


def _is_better(one: _State, other: _State) -> bool:
    if isinstance(one.symptom, EngineFailure) or isinstance(other.symptom, EngineFailure):
        return isinstance(other.symptom, EngineFailure)
    return sum(t.wrong for t in one.symptom.values()) < sum(t.wrong for t in other.symptom.values())
