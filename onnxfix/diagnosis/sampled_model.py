"""A model with the inputs that it is examined on. Runs it, or pieces of it."""

from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace

import numpy as np
import onnx_ir as ir

from onnxfix.diagnosis.pieces import boundary, cut, expose
from onnxfix.graph import Array, constant, dims, runtime_inputs
from onnxfix.graph.io.load import load
from onnxfix.runtime.inputs.profile import Profile, profile_of_samples
from onnxfix.runtime.inputs.samples import Tensors
from onnxfix.runtime.model_file import ModelFile
from onnxfix.runtime.runtime import Runtime
from onnxfix.runtime.simulation.rounding import widen
from onnxfix.runtime.tensorrt.plan import plan_build
from onnxfix.runtime.worker import WorkerError
from onnxfix.verification.compare import tolerance_for
from onnxfix.verification.original.baseline import Baseline

Edit = Callable[[ir.Model], object]


@dataclass(frozen=True)
class SampledModel:
    runtime: Runtime
    file: ModelFile
    samples: list[Tensors]
    profile: Profile

    @classmethod
    def of(cls, baseline: Baseline, file: ModelFile | None = None) -> "SampledModel":
        """The original, or a candidate with the same inputs, on the baseline's samples."""
        file = file or baseline.original
        return cls(baseline.runtime, file, list(baseline.samples), baseline.profile)

    @property
    def tolerance(self) -> float:
        return tolerance_for(self.runtime.settings, self.file)

    @property
    def graph(self) -> ir.Graph:
        return self.file.model.graph

    @property
    def outputs(self) -> list[str]:
        return [value.name or "" for value in self.graph.outputs]

    def sample(self, number: int) -> "SampledModel":
        return replace(self, samples=[self.samples[number]])

    def build(self, model: ir.Model | None = None, tf32: bool = True) -> None:
        """An engine for these samples, of this model or of a changed copy."""
        model = model or self.file.model
        self.runtime.build(model, plan_build(model, self.profile, tf32=tf32))

    def on_cpu(self, names: Iterable[str], edit: Edit = widen) -> list[Tensors]:
        """The named tensors for each sample. The default edit computes everything in FP32."""

        def prepare(model: ir.Model) -> None:
            edit(model)
            expose(model, names, alone=True)

        session = self.runtime.session(self.file, edit=prepare)
        try:
            return [session.run(feeds) for feeds in self.samples]
        finally:
            session.discard()

    @contextmanager
    def piece(self, nodes: Collection[ir.Node]) -> Iterator["SampledModel"]:
        """Some nodes as a model of their own, with the values that reach them in the whole."""
        values = self._values(boundary(nodes))
        model = load(self.file.path)
        cut(model, {n for n, node in enumerate(self.graph) if node in nodes}, values)
        types = {v.name or "": v.dtype.numpy() for v in runtime_inputs(model) if v.dtype}
        samples: list[Tensors] = [{n: s[n].astype(types[n]) for n in types} for s in values]
        with self.runtime.staged(model) as staged:
            file = ModelFile(staged.path, load(staged.path))
            yield SampledModel(self.runtime, file, samples, profile_of_samples(samples))

    def _values(self, values: list[ir.Value]) -> list[Tensors]:
        """Real where the CPU can compute them, and otherwise made up."""
        inner = [value for value in values if not value.is_graph_input()]
        known = {v.name or "": array for v in inner if (array := constant(v)) is not None}
        unknown = {value.name or "": value for value in inner if value.name not in known}
        found: list[Tensors] = [{} for _ in self.samples]
        with suppress(WorkerError):
            found = self.on_cpu(unknown) if unknown else found
        return [
            {
                **feeds,
                **known,
                **{n: real[n] if n in real else _ones(v) for n, v in unknown.items()},
            }
            for feeds, real in zip(self.samples, found, strict=True)
        ]


def _ones(value: ir.Value) -> Array:
    shape = [1 if size is None else size for size in dims(value) or ()]
    return np.ones(shape, (value.dtype or ir.DataType.FLOAT).numpy())
