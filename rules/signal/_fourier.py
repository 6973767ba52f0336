"""The discrete Fourier transform as a matrix."""

import math

from onnxfix.graph import Builder, Expr
from onnxfix.rewrite import Declined

from .._lib import FLOAT, Size, at_least, folded, iota, real

MAX_ELEMENTS = 1 << 25


def check_size(*sizes: Size) -> None:
    if math.prod(size for size in sizes if isinstance(size, int)) > MAX_ELEMENTS:
        raise Declined(
            "its Fourier matrix would exceed 2^25 elements; transform outside the engine"
        )


def basis(op: Builder, length: Size, samples: Size, parts: int, bins: Size, inverse: bool) -> Expr:
    """[samples, parts, bins, 2]: what the real and any imaginary part of a sample add to a bin."""
    turns = iota(op, samples).unsqueeze(1) * iota(op, bins)
    # Whole turns go in integers, where that is exact.
    turns = (turns - turns / at_least(length, 1) * length).cast(FLOAT) / real(op, length)
    angle = folded(turns * (2 * math.pi if inverse else -2 * math.pi)).unsqueeze(1, 3)
    cos, sin = op.Cos(angle), op.Sin(angle)
    of_real = op.Concat(cos, sin, axis=3)
    return of_real if parts == 1 else op.Concat(of_real, op.Concat(-sin, cos, axis=3), axis=1)


def size_from(count: Expr) -> Size:
    """The size that a tensor of one integer holds."""
    try:
        return int(count.numpy().item())
    except Declined:
        return count.op.vector(count)
