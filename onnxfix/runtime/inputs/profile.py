"""The optimisation profile that covers a set of samples."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from onnxfix.runtime.inputs.samples import Tensors
from onnxfix.settings import Shapes

_MAX_SHAPE_TENSOR = 64


@dataclass(frozen=True)
class Profile:
    shapes: dict[str, list[list[int]]]
    """Each input's min, opt and max shape."""
    values: dict[str, list[list[int]]] = field(default_factory=dict)
    """The same for the contents of small inputs, in case TensorRT reads them as shapes."""


def profile_of_shapes(shapes: Sequence[Shapes], opt: Shapes | None = None) -> Profile:
    usual = {**shapes[-1], **(opt or {})}
    return Profile({name: _bounds([s[name] for s in shapes], usual[name]) for name in shapes[0]})


def profile_of_samples(samples: Sequence[Tensors], opt: Shapes | None = None) -> Profile:
    shapes = [{name: array.shape for name, array in sample.items()} for sample in samples]
    profile = profile_of_shapes(shapes, opt)
    for name, last in samples[-1].items():
        if last.ndim <= 1 and last.size <= _MAX_SHAPE_TENSOR and last.dtype.kind in "biuf":
            same_size = (sample[name] for sample in samples if sample[name].shape == last.shape)
            rows = [
                np.nan_to_num(array.ravel(), posinf=0, neginf=0).astype(np.int64).tolist()
                for array in same_size
            ]
            profile.values[name] = _bounds(rows, rows[-1])
    return profile


def _bounds(rows: Sequence[Sequence[int]], usual: Sequence[int]) -> list[list[int]]:
    columns = list(zip(*rows, strict=False))
    return [list(map(min, columns)), list(usual), list(map(max, columns))]
