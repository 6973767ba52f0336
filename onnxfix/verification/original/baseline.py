"""What the original model computes, on the inputs that candidates are judged by."""

import itertools
import time
from collections.abc import Mapping, Sequence
from functools import cached_property, partial

import onnx_ir as ir

from onnxfix.errors import InputError
from onnxfix.graph import runtime_inputs
from onnxfix.graph.operators.branches import is_container
from onnxfix.progress import announce
from onnxfix.runtime.cpu import Session
from onnxfix.runtime.inputs.generate import STYLES, Style, generate
from onnxfix.runtime.inputs.profile import Profile, profile_of_samples
from onnxfix.runtime.inputs.samples import Feeds, Tensors, read_samples
from onnxfix.runtime.inputs.sizes import requested_shapes, shape_ladder
from onnxfix.runtime.model_file import ModelFile
from onnxfix.runtime.runtime import Runtime
from onnxfix.runtime.worker import WorkerDied, WorkerError
from onnxfix.settings import Shapes
from onnxfix.verification.compare import EXACT, differences
from onnxfix.verification.original.exploration import Exploration
from onnxfix.verification.original.noise import Noise, NoiseMeter
from onnxfix.verification.original.variations import Variation, Varier

MAX_REAL_SAMPLES = 16


class Baseline:
    """`unavailable` says why there is none, if the original cannot be run.

    Every level compares the `samples`. The `variations` are compared only on the CPU. They are made
    if any models are `explored`, and take the branches of each.
    """

    def __init__(
        self, runtime: Runtime, original: ModelFile, explored: Sequence[ModelFile] = ()
    ) -> None:
        self.runtime, self.original, settings = runtime, original, runtime.settings
        self.requested = requested_shapes(original.model, settings)
        real = read_samples(settings.inputs, runtime_inputs(original.model))
        self.samples: list[Feeds] = list(itertools.islice(real, MAX_REAL_SAMPLES))
        self.real_count = len(self.samples)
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
        self._was_repeated = False
        self._slowest = 0.0
        if unused := sum(1 for _ in real):
            self.notes.append(
                f"The first {self.real_count} of {self.real_count + unused} samples were compared."
            )
        announce("running the original")
        try:
            self._run_original(explored)
        except WorkerError as error:
            self.unavailable = f"the original cannot be run on the CPU: {error}"
            self.expected = []
            if not self.samples or self.requested:
                shapes = next(shape_ladder(original.model, self.requested))
                self.samples += [generate(original.model, s, n) for n, s in enumerate(shapes)]

    @cached_property
    def profile(self) -> Profile:
        return profile_of_samples(self.samples, self.requested[1] if self.requested else None)

    @cached_property
    def noises(self) -> list[Noise]:
        """The original's own. A gap's `sample` counts the samples, then the variations."""
        return self._meter(self.original, self.variations).own_noises(self.original.model)

    def tf32_noise(self, candidate: ModelFile, names: Mapping[str, str]) -> Noise:
        """What TF32 alone would cause in `candidate`, whose outputs `names` renames."""
        return self._meter(candidate, []).tf32(names)

    @cached_property
    def is_random(self) -> bool:
        """Whether the outputs depend on random nodes, for these samples."""
        meter = self._meter(self.original, [])
        return self.original.random and any(gap.error for gap in meter.effects(seed=2))

    def repeat_on_one_thread(self) -> bool:
        """Some of onnxruntime's kernels race. If that shows, it stays on one thread from here on.

        Returns whether the expected results changed. Only the first call does anything.
        """
        if self._was_repeated:
            return False
        self._was_repeated = True
        announce("running the original on one thread")
        feeds, before = self._all(self.variations)
        try:
            session = self.open(self.original, threads=1)
            after = [session.run(sample) for sample in feeds]
        except WorkerError:
            return False
        session.discard()
        if not any(gap.exceeds(EXACT) for gap in differences(before, after)):
            return False
        self.use_one_thread()
        self.expected = after[: len(self.samples)]
        for variation, outputs in zip(self.variations, after[len(self.samples) :], strict=True):
            variation.expected = outputs
        self.__dict__.pop("noises", None)
        return True

    def use_one_thread(self) -> None:
        self.threads = 1
        self.notes.append("onnxruntime's results vary with its threads, so it ran on one.")

    def open(self, file: ModelFile, **options: object) -> Session:
        return self.runtime.session(file, **{"threads": self.threads} | options)

    def _all(self, variations: list[Variation]) -> tuple[list[Feeds], list[Tensors]]:
        feeds = [*self.samples, *(variation.feeds for variation in variations)]
        return feeds, [*self.expected, *(variation.expected for variation in variations)]

    def _meter(self, file: ModelFile, variations: list[Variation]) -> NoiseMeter:
        return NoiseMeter(partial(self.open, file), *self._all(variations), len(self.samples))

    def _run_original(self, explored: Sequence[ModelFile]) -> None:
        session, model = self.open(self.original), self.original.model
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
        style = self._add_generated(session, model) if not self.samples or self.requested else None
        if explored:
            self._explore(session, explored, None if self.real_count else style)
        session.discard()

    def _explore(
        self, session: Session, explored: Sequence[ModelFile], style: Style | None
    ) -> None:
        """Only generated samples, which have a `style`, are varied."""
        model = self.original.model
        found = Exploration(model, self.samples, self.expected, self._slowest)
        varier = style and partial(Varier, model, style=style, may_resize=not self.requested)
        if varier:
            found.choose_base(session, varier)
        for file in explored:
            if all(value.name in self.samples[0] for value in runtime_inputs(file.model)):
                found.cover_branches(file.model, partial(self.open, file), varier)
        if varier:
            found.vary(session, varier)
        # The last sample has the shapes that the engine is tuned for.
        self.samples[-1:-1] = (variation.feeds for variation in found.promoted)
        self.expected[-1:-1] = (variation.expected for variation in found.promoted)
        self.variations, self.unresponsive = found.variations, found.unresponsive
        self.notes += found.notes

    def _timed(self, session: Session, feeds: Feeds) -> Tensors:
        started = time.monotonic()
        outputs = session.run(feeds)
        self._slowest = max(self._slowest, time.monotonic() - started)
        return outputs

    def _add_generated(self, session: Session, model: ir.Model) -> Style:
        errors: list[WorkerError] = []
        for style, shapes in itertools.product(STYLES, shape_ladder(model, self.requested)):
            distinct = _at_least_two(shapes)
            try:
                samples = [generate(model, s, seed, style) for seed, s in enumerate(distinct)]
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
                return style
        if self.requested:
            raise InputError(f"the original fails at the given shapes: {errors[0]}")
        raise WorkerError(f"no generated input suits it; pass --inputs or --shape ({errors[0]})")


def _at_least_two(shapes: list[Shapes]) -> list[Shapes]:
    distinct = [s for position, s in enumerate(shapes) if s not in shapes[:position]]
    return distinct if len(distinct) > 1 else distinct * 2
