"""Every tensor of one run on the CPU, each reduced to a few numbers."""

import functools
import math
import zlib
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from onnxfix.diagnosis.pieces import computed
from onnxfix.diagnosis.sampled_model import Edit, SampledModel
from onnxfix.graph import Array, dims
from onnxfix.progress import announce
from onnxfix.runtime.simulation.rounding import widen
from onnxfix.verification.compare import EFFECTIVELY_INFINITE

_BYTES_PER_RUN = 1 << 29
_GUESSED_SIZE = 64
_FEW = 8
# Primes, so that no stride of a tensor lines up with them.
_BUCKETS, _ROWS = 251, 263


@dataclass(frozen=True, eq=False)
class Summary:
    shape: tuple[int, ...]
    sketch: Array
    """The elements, summed into buckets with random signs, which keeps L2 distances."""
    infinities: int
    """A checksum of where it is NaN or infinite; 0 for nowhere."""
    peak: float

    def distance(self, other: "Summary") -> float:
        """The relative L2 error of `other`, to within about a tenth of itself."""
        if (self.shape, self.infinities) != (other.shape, other.infinities):
            return math.inf
        return float(distances(self.sketch, other.sketch))


Survey = dict[str, Summary]


def distances(sketch: Array, others: Array) -> Array:
    return np.linalg.norm(others - sketch, axis=-1) / (np.linalg.norm(sketch) or 1.0)


def survey(sampled: SampledModel, edit: Edit = widen) -> Survey:
    """Summarises the inputs and the computed tensors. There must be just one sample."""
    announce(f"measuring every tensor{'' if edit is widen else ' in simulation'}")
    (feeds,) = sampled.samples
    found = {name: summarise(array) for name, array in feeds.items()}
    for names in _batches(sampled):
        (tensors,) = sampled.on_cpu(names, edit)
        found |= {name: summarise(tensors[name]) for name in names if name in tensors}
    return found


def peaks(found: Survey) -> dict[str, float]:
    return {name: summary.peak for name, summary in found.items()}


def summarise(array: Array) -> Summary:
    if array.dtype.kind in "OUS":
        checksums = [zlib.crc32(str(item).encode()) for item in array.flat]
        array = np.array(checksums).reshape(array.shape)
    flat = array.astype(np.float64).ravel()
    special = ~(np.abs(flat) < EFFECTIVELY_INFINITE)
    infinities = 0
    if special.any():
        kinds = special * (1 + (flat > 0) + 2 * (flat < 0))
        infinities = 1 + zlib.crc32(kinds.astype(np.uint8).tobytes())
        flat[special] = 0
    return Summary(array.shape, _sketch(flat), infinities, float(np.abs(flat).max(initial=0)))


def _sketch(flat: Array) -> Array:
    period = _BUCKETS * _ROWS
    if flat.size > period:
        blocks = np.pad(flat, (0, -flat.size % period)).reshape(-1, period)
        flat = np.resize(_signs(), len(blocks)) @ blocks
    signed = flat * _signs()[: flat.size]
    return np.pad(signed, (0, -flat.size % _BUCKETS)).reshape(-1, _BUCKETS).sum(axis=0)


@functools.cache
def _signs() -> Array:
    return np.random.default_rng(0).choice([-1.0, 1.0], _BUCKETS * _ROWS)


def _batches(sampled: SampledModel) -> Iterator[list[str]]:
    values = computed(sampled.graph)
    dynamic = [name for name, value in values.items() if None in (dims(value) or (None,))]
    shapes = sampled.shapes(dynamic) if len(dynamic) > _FEW else {}
    batch: list[str] = []
    size = 0
    for name, value in values.items():
        batch.append(name)
        guess = [n or _GUESSED_SIZE for n in dims(value) or (None,) * 3]
        size += 4 * math.prod(shapes.get(name, guess))
        if size > _BYTES_PER_RUN:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch
