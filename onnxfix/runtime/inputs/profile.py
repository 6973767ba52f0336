"""The optimisation profile that covers a set of samples."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import onnx_ir as ir

from onnxfix.runtime.inputs.generate import generate
from onnxfix.runtime.inputs.samples import Feeds, Tensors, shapes_of, user_samples
from onnxfix.runtime.inputs.sizes import SizeChoice
from onnxfix.settings import Settings

_MAX_SHAPE_TENSOR = 64
_MAX_STAND_IN = 1 << 22


@dataclass(frozen=True)
class Profile:
    shapes: dict[str, list[list[int]]]
    """Each input's min, opt and max shape."""
    values: dict[str, list[list[int]]] = field(default_factory=dict)
    """The same for the contents of small inputs, in case TensorRT reads them as shapes."""


def outline(sample: Tensors) -> Tensors:
    """All that a profile needs of a sample, in next to no memory."""
    return {
        name: array if array.size <= _MAX_SHAPE_TENSOR else np.broadcast_to(np.int8(0), array.shape)
        for name, array in sample.items()
    }


def profile_of_samples(samples: Sequence[Tensors]) -> Profile:
    shapes = {name: [sample[name].shape for sample in samples] for name in samples[0]}
    profile = Profile({name: _bounds(rows, rows[-1]) for name, rows in shapes.items()})
    for name, last in samples[-1].items():
        if last.ndim <= 1 and last.size <= _MAX_SHAPE_TENSOR and last.dtype.kind in "biuf":
            same_size = (sample[name] for sample in samples if sample[name].shape == last.shape)
            rows = [
                np.nan_to_num(array.ravel(), posinf=0, neginf=0).astype(np.int64).tolist()
                for array in same_size
            ]
            profile.values[name] = _bounds(rows, rows[-1])
    return profile


def profile_for(
    sizes: SizeChoice, samples: Sequence[Tensors], is_generous: bool = False
) -> Profile:
    """It covers the given sizes too. The engine is tuned for the last sample, by default."""
    shapes = sizes.bounds([shapes_of(sample) for sample in samples], is_generous)
    return Profile(shapes, profile_of_samples(samples).values)


def stand_in_samples(model: ir.Model, sizes: SizeChoice) -> list[Feeds]:
    """For a model that is not run, at the sizes that it would be run at."""
    return [
        generate(model, shapes, seed, most=_MAX_STAND_IN)
        for seed, shapes in enumerate(next(sizes.attempts()))
    ]


def unverified_profile(model: ir.Model, settings: Settings) -> tuple[Profile, SizeChoice]:
    """What verification would start from."""
    samples = [outline(sample) for sample in user_samples(settings, model)]
    sizes = SizeChoice(model, settings, [shapes_of(sample) for sample in samples])
    real = list(samples)
    if not samples or sizes.request.is_given:
        samples += stand_in_samples(model, sizes)
    ran = [shapes_of(sample) for sample in samples]
    corners = [options[0] for options in sizes.corners(ran) if options]
    shapes = sizes.bounds([*corners, *ran], is_generous=True)
    return Profile(shapes, profile_of_samples(real or samples).values), sizes


def _bounds(rows: Sequence[Sequence[int]], usual: Sequence[int]) -> list[list[int]]:
    columns = list(zip(*rows, strict=False))
    return [list(map(min, columns)), list(usual), list(map(max, columns))]
