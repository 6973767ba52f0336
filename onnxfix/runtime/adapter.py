"""Runs an original on the inputs of a model whose inputs were renamed, bound or batched."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from onnxfix.errors import InputError
from onnxfix.graph import Array, runtime_inputs
from onnxfix.graph.io.stamp import FreedBatch, recorded_reshaping
from onnxfix.runtime.inputs.samples import Tensors
from onnxfix.runtime.worker import WorkerError
from onnxfix.settings import Settings
from onnxfix.sizing.binding import fitted


@dataclass(frozen=True)
class Adapter:
    names: Mapping[str, str]
    """The new name of each of the original's inputs."""
    bound: Tensors
    batch: FreedBatch | None
    outputs: tuple[str, ...]

    @classmethod
    def between(cls, original: ir.Model, reshaped: ir.Model, settings: Settings) -> "Adapter":
        """From what `reshaped` records of itself, and the original does not."""
        record, bound = recorded_reshaping(reshaped), {}
        kept = {value.name for value in runtime_inputs(reshaped)}
        inputs = {value.name or "": value for value in runtime_inputs(original)}
        names = {old: old if old in kept else record.new_name(old) for old in inputs}
        for old, new in ((old, new) for old, new in names.items() if new in record.bound):
            given = settings.bind.get(old, settings.bind.get(new, record.bound[new]))
            if given is None:
                raise InputError(f"the input {old!r} was made a constant: pass the same --bind")
            bound[new] = fitted(given, inputs[old])
        batch = None if recorded_reshaping(original).batch else record.batch
        return cls(names, bound, batch, tuple(v.name or "" for v in original.graph.outputs))

    def run(self, run: Callable[[Tensors], Tensors], feeds: Tensors) -> Tensors:
        """A batch is run in parts, and the results are joined."""
        if (batch := self.batch) is None:
            return run(self.for_original(feeds))
        parts = [run(self.for_original(part)) for part in self.parts(feeds)]
        count = next(len(feeds[name]) for name in batch.inputs if name in feeds)
        axes = dict(zip(self.outputs, batch.output_axes, strict=False))
        return {
            name: _joined([part[name] for part in parts], axes.get(name), count / batch.size)
            for name in parts[0]
        }

    def parts(self, feeds: Tensors) -> Iterator[Tensors]:
        """Each has the batch that was exported. The last is filled up from the first."""
        if (batch := self.batch) is None:
            yield feeds
            return
        counts = {len(feeds[name]) for name in batch.inputs if name in feeds}
        if len(counts) != 1 or not (count := counts.pop()):
            raise WorkerError("the inputs hold no items, or different numbers of them")
        for start in range(0, count, batch.size):
            items = np.arange(start, start + batch.size) % count
            yield {name: a[items] if name in batch.inputs else a for name, a in feeds.items()}

    def for_original(self, feeds: Tensors) -> Tensors:
        whole = {**feeds, **self.bound}
        return {old: whole[new] for old, new in self.names.items() if new in whole}


def _joined(parts: list[Array], axis: int | None, wanted: float) -> Array:
    """`wanted` is how many parts' worth to keep."""
    if axis is None:
        return parts[0]
    try:
        return np.concatenate(parts, axis).take(range(round(parts[0].shape[axis] * wanted)), axis)
    except (ValueError, IndexError):
        raise WorkerError("its results for the parts of a batch do not fit together") from None
