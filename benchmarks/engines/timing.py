"""Builds engines, and times them one at a time."""

import sys
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass

import numpy as np

from onnxfix.graph.io.load import load
from onnxfix.runtime.inputs.profile import profile_of_samples
from onnxfix.runtime.inputs.samples import Tensors
from onnxfix.runtime.model_file import ModelFile
from onnxfix.runtime.tensorrt.client import TensorRT, open_tensorrt
from onnxfix.runtime.tensorrt.failures import EngineFailure
from onnxfix.runtime.tensorrt.plan import plan_build
from onnxfix.settings import Settings
from onnxfix.verification.compare import differences, worst

from .files import Files
from .inputs import feeds_for, first_items
from .operators import CASES
from .subjects import Form, Subject

_TURNS, _SECONDS = 3, 0.06
_EAGER_RUNS = 20


@dataclass
class Measured:
    milliseconds: float | None = None
    error: float | None = None
    failure: str | None = None


class _Engine:
    def __init__(self, files: Files, subject: Subject, form: Form, tensorrt: TensorRT) -> None:
        self._files, self._subject, self._form, self._tensorrt = files, subject, form, tensorrt
        self._feeds: Tensors = {}
        self.measured = Measured()

    def build_and_compare(self) -> None:
        files, subject, form = self._files, self._subject, self._form
        if not (path := files.path(subject, form)).exists():
            self.measured.failure = "no model"
            return
        file = ModelFile(path, load(path))
        self._feeds = feeds_for(files.source(form.model or subject.model), subject.sizes)
        profile = profile_of_samples([self._feeds])
        plan = plan_build(file.model, profile, tf32=files.allows_tf32(subject, form))
        try:
            self._tensorrt.build(file, plan)
            outputs = first_items(self._tensorrt.run(self._feeds), subject.sizes)
        except EngineFailure as failure:
            print(f"{path}: {failure}", file=sys.stderr)
            self.measured.failure = "no engine"
            return
        expected = dict(enumerate(np.load(files.expected(subject, form)).values()))
        actual = {n: outputs[value.name] for n, value in enumerate(file.model.graph.outputs)}
        gap = worst(differences([expected], [actual]))
        self.measured.error = float("inf") if gap.problem else gap.error

    def time(self) -> None:
        if self.measured.failure is None:
            taken = self._tensorrt.milliseconds(self._feeds, _SECONDS)
            self.measured.milliseconds = min(taken, self.measured.milliseconds or taken)


def measure(
    pairs: Sequence[tuple[Subject, Form]], files: Files, settings: Settings
) -> list[Measured]:
    """Each time is the best of a few turns, in which nothing else runs."""
    with open_tensorrt(settings) as tensorrt:
        if not tensorrt.installation.rtx:
            return [_in_turn(_Engine(files, *pair, tensorrt)) for pair in pairs]
    return _side_by_side(pairs, files, settings)


def _in_turn(engine: _Engine) -> Measured:
    """A classic builder times its kernels on the GPU, and remembers them for the next form."""
    engine.build_and_compare()
    for _ in range(_TURNS):
        engine.time()
    return engine.measured


def _side_by_side(
    pairs: Sequence[tuple[Subject, Form]], files: Files, settings: Settings
) -> list[Measured]:
    with ExitStack() as stack, ThreadPoolExecutor(len(pairs)) as pool:
        engines = [
            _Engine(files, *pair, stack.enter_context(open_tensorrt(settings))) for pair in pairs
        ]
        list(pool.map(_Engine.build_and_compare, engines))
        for engine in engines * _TURNS:
            engine.time()
    return [engine.measured for engine in engines]


def eager_milliseconds(name: str) -> float:
    import torch

    case, times = CASES[name], []
    tensors = [torch.from_numpy(array).cuda() for array in case.feeds().values()]
    for _ in range(_EAGER_RUNS):
        start = time.perf_counter()
        case.eager(*tensors)
        torch.cuda.synchronize()
        times.append(time.perf_counter() - start)
    return 1000 * min(times)
