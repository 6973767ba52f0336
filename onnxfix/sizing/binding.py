"""The constants that --bind gives, fitted to a model's inputs."""

import math
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir

from onnxfix.errors import InputError, did_you_mean, first_line
from onnxfix.graph import Array, dims, runtime_inputs
from onnxfix.graph.io.stamp import recorded_reshaping
from onnxfix.settings import Settings
from onnxfix.sizing.arrays import check_shape, converted


def bound_values(model: ir.Model, settings: Settings) -> dict[str, Array]:
    """By input name, leaving out those that an earlier run bound alike. Raises `InputError`."""
    inputs, record = {v.name or "": v for v in runtime_inputs(model)}, recorded_reshaping(model)
    arrays = {}
    for written, given in settings.bind.items():
        name = written if written in inputs else record.new_name(written)
        if name in inputs:
            arrays[name] = fitted(given, inputs[name])
        elif name not in record.bound:
            raise InputError(
                f"--bind: the model has no input {name!r}; it has "
                f"{', '.join(map(repr, inputs))}.{did_you_mean(name, inputs)}"
            )
        elif (earlier := record.bound[name]) is not None and not _is_same(earlier, _read(given)):
            raise InputError(f"--bind: {name!r} is the constant {earlier} already")
    if arrays and len(arrays) == len(inputs):
        raise InputError("--bind would leave the model with no input, which TensorRT cannot build")
    return arrays


def fitted(given: Any, value: ir.Value) -> Array:
    """One number fills a static input, and a flat list takes its shape."""
    if not isinstance(value.type, ir.TensorType) or value.is_graph_output():
        raise InputError(f"--bind: {value.name!r} is not a tensor, or is an output too")
    array, shape = _read(given), dims(value)
    if shape is not None and array.ndim <= 1 and not isinstance(given, Path):
        sizes = [array.size if size is None else size for size in shape]
        if None not in shape[:-1] and array.size in (1, math.prod(sizes)):
            array = np.resize(array, sizes)
    check_shape(value, array.shape, "--bind")
    return converted(array, value, "--bind")


def _read(given: Any) -> Array:
    try:
        loaded = np.load(given, allow_pickle=False) if isinstance(given, Path) else np.array(given)
    except (OSError, ValueError, EOFError, TypeError, RuntimeError, MemoryError) as error:
        cause = "it is not plain numpy data" if "pickle" in str(error) else first_line(error)
        raise InputError(f"--bind: cannot read {given}: {cause}") from None
    if not isinstance(loaded, np.ndarray) or loaded.dtype.kind not in "biuf":
        raise InputError(f"--bind: {given} is not one array of numbers")
    return loaded


def _is_same(earlier: Any, array: Array) -> bool:
    before = np.ravel(np.array(earlier, float))
    return array.size in (1, before.size) and np.allclose(before, array.ravel(), 1e-3, 0, True)
