"""A model with the inputs that it is examined on. Runs it, or pieces of it."""

from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace

import numpy as np
import onnx_ir as ir

from onnxfix.diagnosis.pieces import boundary, computed, cut, expose
from onnxfix.graph import Array, constant, dims, runtime_inputs
from onnxfix.graph.io.load import load
from onnxfix.runtime.inputs.profile import Profile, profile_of_samples
from onnxfix.runtime.inputs.samples import Tensors
from onnxfix.runtime.model_file import ModelFile
from onnxfix.runtime.runtime import Runtime
from onnxfix.runtime.simulation.rounding import bare_node, widen
from onnxfix.runtime.tensorrt.client import Kernels
from onnxfix.runtime.tensorrt.failures import EngineFailure
from onnxfix.runtime.tensorrt.plan import plan_build
from onnxfix.runtime.worker import WorkerError
from onnxfix.verification.compare import EXACT, tolerance_for
from onnxfix.verification.original.baseline import Baseline

_SHAPE = "onnxfix/shape/"

Edit = Callable[[ir.Model], object]


@dataclass(frozen=True)
class SampledModel:
    runtime: Runtime
    file: ModelFile
    samples: list[Tensors]
    profile: Profile
    tf32: bool = True
    kernels: Kernels = "specialised"
    is_scrutinised: bool = False
    """Its outputs are wrong as soon as they are clearly further off than simulated rounding."""
    is_steady: bool = True
    """Otherwise its engine is wrong only in some runs."""

    @classmethod
    def of(cls, baseline: Baseline, file: ModelFile | None = None) -> "SampledModel":
        """The original, or a candidate with the same inputs, on the baseline's samples."""
        file = file or baseline.original
        return cls(baseline.runtime, file, list(baseline.samples), baseline.profile)

    @property
    def tolerance(self) -> float:
        return EXACT if self.is_scrutinised else tolerance_for(self.runtime.settings, self.file)

    @property
    def graph(self) -> ir.Graph:
        return self.file.model.graph

    @property
    def outputs(self) -> list[str]:
        return [value.name or "" for value in self.graph.outputs]

    def sample(self, number: int) -> "SampledModel":
        return replace(self, samples=[self.samples[number]])

    def build(
        self, model: ir.Model | None = None, meanwhile: Callable[[], object] = lambda: None
    ) -> None:
        """An engine for these samples, of this model or of a changed copy."""
        model = model or self.file.model
        plan = plan_build(model, self.profile, tf32=self.tf32)
        self.runtime.build(model, plan, meanwhile=meanwhile)

    def on_gpu(self) -> list[Tensors]:
        """What the engine that was built last gives for each sample."""
        return [self.runtime.tensorrt.run(feeds, self.kernels) for feeds in self.samples]

    def for_each_set_of_kernels(self) -> list["SampledModel"]:
        sets = self.runtime.tensorrt.kernel_sets(plan_build(self.file.model, self.profile))
        return [replace(self, kernels=kernels) for kernels in sets]

    def milliseconds(self) -> float | None:
        """What the engine that was built last takes."""
        with suppress(EngineFailure):
            return self.runtime.tensorrt.milliseconds(self.samples[-1])
        return None

    def shapes(self, names: Collection[str]) -> dict[str, list[int]]:
        """On the first sample. ONNX's inference makes some of the mistakes that TensorRT does."""

        def measure(model: ir.Model) -> None:
            widen(model)
            values = computed(model.graph)
            for name in (name for name in names if name in values):
                model.graph.append(node := bare_node(model, "Shape", values[name]))
                node.outputs[0].name = _SHAPE + name

        try:
            (found,) = self.sample(0).on_cpu([_SHAPE + name for name in names], measure)
        except WorkerError:
            return {}
        return {name: found[_SHAPE + name].tolist() for name in names if _SHAPE + name in found}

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
            yield replace(self, file=file, samples=samples, profile=profile_of_samples(samples))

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
