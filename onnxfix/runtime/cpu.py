"""Runs a model file on the CPU, by whatever means can load it."""

import contextlib
import math
import re
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

import numpy as np
import onnx_ir as ir

from onnxfix.graph import attribute, operator, runtime_inputs, walk
from onnxfix.graph.io.load import load
from onnxfix.graph.io.save import save
from onnxfix.runtime.adapter import Adapter
from onnxfix.runtime.inputs.samples import Tensors
from onnxfix.runtime.model_file import ModelFile
from onnxfix.runtime.saturation import avoid_saturation
from onnxfix.runtime.scratch import Scratch
from onnxfix.runtime.simulation.rounding import widen
from onnxfix.runtime.substitutes import cut_out_plugins, rounding_nodes, seed_random_nodes
from onnxfix.runtime.worker import Worker, WorkerDied, WorkerError

WORKER = "reference_worker.py"
# IR 10 is the newest that changes anything but the list of data types.
_WIDELY_READ_IR = 10


class Session:
    """One model, opened for running. Unless `edit` prepares it, FP16 and BF16 run as FP32."""

    def __init__(
        self,
        file: ModelFile,
        worker: Worker,
        scratch: Scratch,
        timeout: float,
        edit: Callable[[ir.Model], object] | None = None,
        original_names: Mapping[str, str] | None = None,
        seed: int = 1,
        threads: int = 0,
        adapter: Adapter | None = None,
    ) -> None:
        """With 0 `threads`, onnxruntime chooses."""
        self._threads, self._adapter = threads, adapter
        self._worker, self._timeout, self._file = worker, timeout, file
        self._path, self._action = file.path, "open"
        self._inputs = runtime_inputs(file.model)
        self.fallback: str | None = None
        """Why onnxruntime could not load the file as it is, and what was done instead."""
        self.dropped_outputs: list[str] = []
        refusal = None
        if file.runs_as_is and edit is None and (refusal := self._try_open()) is None:
            return
        model = load(file.path)
        self.dropped_outputs = cut_out_plugins(model, original_names or {}) if file.plugins else []
        seed_random_nodes(model, seed)
        for node in rounding_nodes(model):
            del node.attributes["accuracy_level"]
        (edit or widen)(model)
        _spell_out_idle_casts(model)
        avoid_saturation(model)
        model.ir_version = min(model.ir_version, _WIDELY_READ_IR)
        self._inputs = runtime_inputs(model)
        self._path = scratch.new_path()
        save(model, self._path, durable=False)
        if (second_refusal := self._try_open()) is None:
            self.fallback = refusal and f"({refusal}), so a re-saved copy ran"
            return
        self._action = "open_evaluator"
        if self._try_open() is not None:
            raise WorkerError(second_refusal)
        self.fallback = f"({second_refusal}), so onnx.reference ran it"

    def run(self, feeds: Tensors, timeout: float = math.inf) -> Tensors:
        run = partial(self._run, timeout=timeout, unadapted=feeds)
        return run(feeds) if self._adapter is None else self._adapter.run(run, feeds)

    def _run(self, feeds: Tensors, timeout: float, unadapted: Tensors) -> Tensors:
        feeds = {**unadapted, **feeds}  # an adapter does not know the inputs that an edit adds
        # Each sample must see the random generators in the same state.
        if self._worker.memo.get("open") is not self or self._file.random:
            self._open()
        bound = {
            value.name: feeds[value.name or ""].astype(value.dtype.numpy(), copy=False)
            for value in self._inputs
            if value.dtype is not None
        }
        try:
            outputs = self._worker.call("run", min(timeout, self._timeout), feeds=bound)
        except WorkerError as error:
            raise type(error)(_tidy(error)) from None
        return dict(_flatten(zip(self._names, outputs, strict=True)))

    def discard(self) -> None:
        """Free the disk space of the copy, if one was made."""
        if self._path != self._file.path:
            with contextlib.suppress(OSError):
                Scratch.remove(self._path)

    def _open(self) -> None:
        self._worker.memo.pop("open", None)
        self._names = self._worker.call(
            self._action, self._timeout, path=str(self._path.absolute()), threads=self._threads
        )
        self._worker.memo["open"] = self

    def _try_open(self) -> str | None:
        try:
            self._open()
        except WorkerDied as error:
            raise WorkerDied(f"onnxruntime {error}") from None
        except WorkerError as error:
            return _tidy(error)
        return None


def _spell_out_idle_casts(model: ir.Model) -> None:
    """onnxruntime drops a Cast from FP32 to FP32, and with it a tensor that a subgraph reads."""
    for node in walk(model.graph):
        if operator(node) == "Cast" and attribute(node, "to") == ir.DataType.FLOAT:
            source = node.inputs[0]
            if source is not None and source.dtype == ir.DataType.FLOAT:
                node.op_type = "Identity"
                node.attributes.clear()


def _flatten(outputs: Any) -> Iterator[tuple[str, Any]]:
    """A sequence counts as one output for each element: `y_0`, `y_1`."""
    for name, output in outputs:
        if isinstance(output, list | dict):
            items = output.items() if isinstance(output, dict) else enumerate(output)
            yield from _flatten((f"{name}_{key}", item) for key, item in items)
        elif output is not None:
            yield name, np.asarray(output)


def _tidy(error: WorkerError) -> str:
    """onnxruntime's message without its codes, source locations and C++ signatures."""
    text = re.sub(
        r"\[ONNXRuntimeError\] : \d+ : \w+ : |Load model from .*? failed: ?", "", str(error)
    )
    text = re.sub(r"/\S+\.(cc|h):\d+ .*?\) (const )?(\[with .*?\] )?", "", text)
    if missing := re.search(r"No Op registered for (\S+)", text):
        return f"it has no {missing[1]} operator"
    return text[:400]
