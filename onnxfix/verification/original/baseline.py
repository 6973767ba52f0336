"""What the original model computes, on the inputs that candidates are judged by."""

import itertools
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, partial

from onnxfix.errors import InputError
from onnxfix.graph import runtime_inputs
from onnxfix.graph.operators.branches import is_container
from onnxfix.progress import announce
from onnxfix.runtime.adapter import Adapter
from onnxfix.runtime.cpu import Session
from onnxfix.runtime.inputs.generate import STYLES, Style, generate
from onnxfix.runtime.inputs.profile import Profile, outline, profile_for, stand_in_samples
from onnxfix.runtime.inputs.samples import Feeds, Tensors, shapes_of, user_samples
from onnxfix.runtime.inputs.sizes import SizeChoice
from onnxfix.runtime.model_file import ModelFile
from onnxfix.runtime.runtime import Runtime
from onnxfix.runtime.simulation.rounding import may_use_tf32
from onnxfix.runtime.worker import WorkerDied, WorkerError
from onnxfix.settings import Shapes
from onnxfix.sizing.description import listing
from onnxfix.verification.compare import EXACT, Difference, differences, surplus
from onnxfix.verification.original.exploration import Exploration
from onnxfix.verification.original.noise import Noise, NoiseMeter, round_to_tf32
from onnxfix.verification.original.padding import find_padding, possible_masks
from onnxfix.verification.original.queries import find_queries
from onnxfix.verification.original.relevance import Relevance
from onnxfix.verification.original.variations import Variation, Varier, corner_at

MAX_REAL_SAMPLES = 16


class Baseline:
    """`unavailable` says why there is none, if the original cannot be run.

    Every level compares the `samples`. The `variations` are compared only on the CPU, but for the
    `corners`, which come first among them. They are made if any models are `explored`, and take the
    branches of each. If a model's inputs were `reshaped`, all of these are inputs of that model.
    """

    def __init__(
        self,
        runtime: Runtime,
        original: ModelFile,
        explored: Sequence[ModelFile] = (),
        reshaped: ModelFile | None = None,
    ) -> None:
        self.runtime, self.original, settings = runtime, original, runtime.settings
        self._model = (reshaped or original).model
        self.adapter = Adapter.between(original.model, self._model, settings) if reshaped else None
        real = user_samples(settings, self._model)
        self.samples: list[Feeds] = list(itertools.islice(real, MAX_REAL_SAMPLES))
        self.real_count = len(self.samples)
        self._not_compared = [outline(sample) for sample in real]
        shapes = [shapes_of(sample) for sample in (*self.samples, *self._not_compared)]
        self.sizes = SizeChoice(self._model, settings, shapes)
        self.corners: list[Variation] = []
        """The smallest sizes that work, where the user gave no minimum."""
        self.doubt: str | None = None
        """Why the sizes that ran prove too little."""
        self._is_solved = True
        self.expected: list[Tensors] = []
        self.variations: list[Variation] = []
        self.unresponsive: list[str] = []
        """The outputs that no generated input changes, although the graph says that one might."""
        self.containers = {v.name or "" for v in original.model.graph.outputs if is_container(v)}
        self.unavailable: str | None = None
        self.dropped_outputs: list[str] = []
        self.notes: list[str] = []
        self.threads = 0
        """How many onnxruntime may use; 0 leaves that to it."""
        self._repeated: set[int] = set()
        self._slowest = 0.0
        self._relevance: Relevance | None = None
        if self._not_compared:
            self.notes.append(
                f"The first {self.real_count} of {len(shapes)} samples were compared."
            )
        announce("running the original")
        try:
            self._run_original(explored)
        except WorkerError as error:
            self.unavailable = f"the original cannot be run on the CPU: {error}"
            self.expected, self._is_solved = [], False
            del self.samples[self.real_count :]
            if self._generates:
                self.samples += stand_in_samples(self._model, self.sizes)

    @cached_property
    def profile(self) -> Profile:
        """It covers the sizes that were given, and every sample."""
        return profile_for(self.sizes, [*self._not_compared, *self.samples])

    @cached_property
    def wide_profile(self) -> Profile:
        """It also reaches down to the corners, and up to a generous example."""
        corners = (corner.feeds for corner in self.corners)
        samples = [*corners, *self._not_compared, *self.samples]
        return profile_for(self.sizes, samples, is_generous=self._is_solved)

    @property
    def _generates(self) -> bool:
        is_freed = self.adapter is not None and self.adapter.batch is not None
        return not self.real_count or self.sizes.request.is_given or is_freed

    @property
    def relevance(self) -> Relevance:
        """What reduced precision and engines are judged by."""
        self._relevance = self._relevance or self._find_relevance()
        return self._relevance

    def case(self, number: int) -> tuple[Tensors, Tensors]:
        """An input and its results. The numbers count the samples, then the variations."""
        feeds, expected = self._all(self.variations)
        return feeds[number], expected[number]

    def differences(self, number: int, actual: Tensors, is_strict: bool) -> list[Difference]:
        """On that case. Unless it `is_strict`, what no task reads is set apart."""
        feeds, expected = self.case(number)
        gaps = (Relevance() if is_strict else self.relevance).differences(feeds, expected, actual)
        gaps += surplus(expected, actual, self.containers)
        return [replace(gap, sample=number) for gap in gaps]

    @cached_property
    def noises(self) -> list[Noise]:
        """The original's own. A gap's `sample` counts the samples, then the variations."""
        return self._meter(self.original, self.variations).own_noises(self.original.model)

    @cached_property
    def relevant_noises(self) -> list[Noise]:
        """The same, over the elements that count."""
        meter = self._meter(self.original, self.variations, is_strict=False)
        return meter.own_noises(self.original.model)

    def tf32_noise(self, candidate: ModelFile, names: Mapping[str, str]) -> Noise:
        """What TF32 alone would cause in `candidate`, whose outputs `names` renames."""
        return self._meter(candidate, self.corners, is_strict=False).tf32(names)

    def tf32_effects(self) -> list[Difference]:
        """How far TF32 alone moves the original's outputs on the samples."""
        return self._meter(self.original, [], is_strict=False).effects(round_to_tf32)

    @cached_property
    def is_random(self) -> bool:
        """Whether the outputs depend on random nodes, for these samples."""
        meter = self._meter(self.original, [])
        return self.original.random and any(gap.error for gap in meter.effects(seed=2))

    def repeat_on_one_thread(self, cases: set[int]) -> bool:
        """Some of onnxruntime's kernels race. If that shows on these cases, it stays on one thread.

        Returns whether the expected results changed. No case is tried twice.
        """
        if self.threads or not (fresh := sorted(cases - self._repeated)):
            return False
        self._repeated |= cases
        announce("running the original on one thread")
        feeds, before = self._all(self.variations)
        try:
            session = self.open(self.original, threads=1)
            gaps = differences((before[n] for n in fresh), (session.run(feeds[n]) for n in fresh))
            races = any(gap.exceeds(EXACT) for gap in gaps)
            after = [session.run(sample) for sample in feeds] if races else []
        except WorkerError:
            return False
        session.discard()
        if not races:
            return False
        self.use_one_thread()
        self.expected = after[: len(self.samples)]
        for variation, outputs in zip(self.variations, after[len(self.samples) :], strict=True):
            variation.expected = outputs
        for stale in ("noises", "relevant_noises"):
            self.__dict__.pop(stale, None)
        return True

    def use_one_thread(self) -> None:
        self.threads = 1
        self.notes.append("onnxruntime's results vary with its threads, so it ran on one.")

    def open(self, file: ModelFile, **options: object) -> Session:
        adapter = self.adapter if file is self.original else None
        return self.runtime.session(file, **{"threads": self.threads, "adapter": adapter} | options)

    def _all(self, variations: list[Variation]) -> tuple[list[Feeds], list[Tensors]]:
        feeds = [*self.samples, *(variation.feeds for variation in variations)]
        return feeds, [*self.expected, *(variation.expected for variation in variations)]

    def _meter(
        self, file: ModelFile, variations: list[Variation], is_strict: bool = True
    ) -> NoiseMeter:
        def compare(feeds: Tensors, expected: Tensors, actual: Tensors) -> list[Difference]:
            return (Relevance() if is_strict else self.relevance).differences(
                feeds, expected, actual
            )

        return NoiseMeter(
            partial(self.open, file), *self._all(variations), len(self.samples), compare
        )

    def _find_relevance(self, session: Session | None = None) -> Relevance:
        if not self.expected:
            return Relevance()
        paddings = []
        if masks := possible_masks(self._model, self.samples):
            with suppress(WorkerError):
                opened = session or self.open(self.original)
                paddings = [find_padding(mask, self.samples, opened.run) for mask in masks]
                if session is None:
                    opened.discard()
        return Relevance(
            (*filter(None, paddings),), find_queries(self.original.model, self.expected)
        )

    def _run_original(self, explored: Sequence[ModelFile]) -> None:
        session = self.open(self.original)
        self.dropped_outputs = session.dropped_outputs
        if session.fallback:
            self.notes.append(f"onnxruntime cannot load the original {session.fallback}.")
        for number, feeds in enumerate(self.samples, 1):
            try:
                self.expected.append(self._timed(session, feeds))
            except WorkerDied:
                raise
            except WorkerError as error:
                raise InputError(f"the original fails on sample {number}: {error}") from None
        style = self._add_generated(session) if self._generates else None
        if explored:
            self._add_corners(session, style or STYLES[0])
            self._explore(session, explored, None if self.real_count else style)
            if self.runtime.settings.precision or any(file.reduced for file in explored):
                self._relevance = self._find_relevance(session)  # it saves opening another
        session.discard()

    def _explore(
        self, session: Session, explored: Sequence[ModelFile], style: Style | None
    ) -> None:
        """Only generated samples, which have a `style`, are varied."""
        model, solution = self._model, self.sizes.solution
        found = Exploration(model, self.samples, self.expected, self._slowest)
        resized = None if self.sizes.request.is_given else solution
        varier = style and partial(Varier, model, style=style, solution=resized)
        if varier:
            found.choose_base(session, varier)
        for file in explored:
            if all(value.name in self.samples[0] for value in runtime_inputs(file.model)):
                found.cover_branches(file.model, partial(self.open, file), varier)
        if varier:
            found.vary(session, varier)
        is_reduced = bool(self.runtime.settings.precision) or any(f.reduced for f in explored)
        if is_reduced or may_use_tf32(model):
            found.demote_loud(even_for_branches=is_reduced)
        # The last sample has the shapes that the engine is tuned for.
        self.samples[-1:-1] = (variation.feeds for variation in found.promoted)
        self.expected[-1:-1] = (variation.expected for variation in found.promoted)
        self.variations, self.unresponsive = [*self.corners, *found.variations], found.unresponsive
        self.notes += found.notes

    def _timed(self, session: Session, feeds: Feeds) -> Tensors:
        if excess := self.sizes.excess(shapes_of(feeds)):
            raise WorkerDied(excess)
        started = time.monotonic()
        outputs = session.run(feeds)
        self._slowest = max(self._slowest, time.monotonic() - started)
        return outputs

    def _add_generated(self, session: Session) -> Style:
        errors: list[WorkerError] = []
        for style, shapes in itertools.product(STYLES, self.sizes.attempts()):
            twice = shapes * 2 if len(shapes) == 1 else shapes
            try:
                samples = [generate(self._model, s, seed, style) for seed, s in enumerate(twice)]
            except InputError:
                if not errors:
                    raise
                continue
            try:
                self.expected += [self._timed(session, feeds) for feeds in samples]
            except WorkerDied:
                raise
            except WorkerError as error:
                errors.append(error)
            else:
                self.samples += samples
                self._judge_sizes(shapes)
                return style
        if self.sizes.request.is_given:
            problem = f"the original fails at the given shapes: {str(errors[0]).rstrip('.')}"
            raise InputError(f"{problem}. {listing(self.sizes.solution)}")
        raise WorkerError(f"no generated input suits it; pass --inputs or --dim ({errors[0]})")

    def _judge_sizes(self, generated: list[Shapes]) -> None:
        self._is_solved = self.sizes.was_foreseen(generated)
        ran = [shapes_of(sample) for sample in self.samples]
        self.notes += filter(None, [self.sizes.shortfall(ran)])
        if not self.real_count and (short := self.sizes.only_at_one(ran)):
            self.doubt = (
                f"the original ran only with {', '.join(short)} at 1, where sizes merely "
                "broadcast; pass --dim or --inputs"
            )

    def _add_corners(self, session: Session, style: Style) -> None:
        ran = [shapes_of(sample) for sample in (*self._not_compared, *self.samples)]
        trials = Exploration(self._model, self.samples, self.expected, self._slowest)
        for options in self.sizes.corners(ran):
            corners = (corner_at(self._model, shapes, self.samples[0], style) for shapes in options)
            trials.keep_first(session, filter(None, corners))
        self.corners = trials.variations
