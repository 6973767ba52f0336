"""Everything that runs a model. Verification, precision and diagnosis share one."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import onnx_ir as ir

from onnxfix.graph.io.save import save
from onnxfix.progress import announce
from onnxfix.runtime.cpu import WORKER, Session
from onnxfix.runtime.model_file import ModelFile
from onnxfix.runtime.scratch import Scratch, scratch_space
from onnxfix.runtime.tensorrt.client import TensorRT, open_tensorrt
from onnxfix.runtime.tensorrt.plan import BuildPlan
from onnxfix.runtime.worker import Worker, borrow
from onnxfix.settings import Settings
from onnxfix.targets.target import Target


@dataclass
class Runtime:
    settings: Settings
    target: Target
    scratch: Scratch
    cpu: Worker
    tensorrt: TensorRT
    builds: int = 0
    """How many times `build` was called."""

    def session(self, file: ModelFile, **options: Any) -> Session:
        return Session(file, self.cpu, self.scratch, self.settings.timeout, **options)

    @contextmanager
    def staged(self, model: ir.Model) -> Iterator[ModelFile]:
        """A model in memory, as the file that would be written."""
        path = self.scratch.new_path()
        try:
            save(model, path, durable=False)
            yield ModelFile(path, model)
        finally:
            Scratch.remove(path)

    def parse(self, model: ir.Model) -> None:
        with self.staged(model) as file:
            self.tensorrt.parse(file)

    def build(
        self,
        model: ir.Model,
        plan: BuildPlan,
        detailed: bool = False,
        meanwhile: Callable[[], object] = lambda: None,
    ) -> None:
        self.tensorrt.check_time()
        self.builds += 1
        announce(f"building engine {self.builds} with {self.tensorrt.installation}")
        with self.staged(model) as file:
            self.tensorrt.build(file, plan, detailed, meanwhile)


@contextmanager
def open_runtime(settings: Settings, target: Target) -> Iterator[Runtime]:
    with (
        scratch_space() as scratch,
        borrow(WORKER) as cpu,
        open_tensorrt(settings, target.releases.rtx) as tensorrt,
    ):
        cpu.start()
        yield Runtime(settings, target, scratch, cpu, tensorrt)
