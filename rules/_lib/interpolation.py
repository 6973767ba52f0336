"""Interpolation as gathers and weights."""

import itertools
from collections.abc import Iterator, Sequence

from onnxfix.graph import Expr

from .numbers import INT64, folded
from .sizes import Size, clamp, iota, product

Tap = tuple[Expr, Expr | None]
"""The index of a pixel along one axis, and its weight, which None makes 1."""

_FARTHEST = 2.0**29  # leaves room for index arithmetic in 32 bits


def tent(distance: Expr) -> Expr:
    return distance.op.Relu(1 - abs(distance))


def cubic(distance: Expr, a: float) -> Expr:
    """Keys's kernel."""
    op, d = distance.op, abs(distance)
    near = ((a + 2) * d - (a + 3)) * d * d + 1
    far = (((d - 5) * d + 8) * d - 4) * a
    return op.Where(d < 1, near, op.Where(d < 2, far, 0))


def taps_round(position: Expr, mode: str = "linear", a: float = -0.75) -> list[Tap]:
    """The pixels that interpolation reads for `position`. They may lie outside the image."""
    op = position.op
    base = op.Round(position) if mode == "nearest" else op.Floor(position)
    index = clamp(base, -_FARTHEST, _FARTHEST).cast(INT64)
    if mode == "nearest":
        return [(index, None)]
    fraction = position - base
    if mode == "linear":
        return [(index, 1 - fraction), (index + 1, fraction)]
    return [(index + step, cubic(fraction - step, a)) for step in (-1, 0, 1, 2)]


def zero_bordered(x: Expr, taps: Sequence[list[Tap]]) -> tuple[Expr, list[list[Tap]]]:
    """Give an image a border of zeros, and point every tap that lies outside at that."""
    border = [0, 0, *[1] * len(taps)]
    moved = [
        [(clamp(index + 1, 0, size + 1), weight) for index, weight in axis]
        for axis, size in zip(taps, x.sizes()[2:], strict=True)
    ]
    return x.op.Pad(x, border * 2), moved


def image_numbers(x: Expr) -> Expr:
    """For `weighted_pixels`, where positions of shape [N, points] belong to the images in turn."""
    return folded(iota(x.op, x.dim(0)).unsqueeze(1))


def weighted_pixels(x: Expr, images: Expr, taps: Sequence[list[Tap]]) -> Iterator[Expr]:
    """For each choice of one tap an axis, its pixels times their weights, with channels last.

    `x` is [N, C, ...]. `images` says which of the N each position reads, and broadcasts with the
    taps.
    """
    op, (batch, channels, *sizes) = x.op, x.sizes()
    rows = x.transpose([0, *range(2, x.rank), 1]).reshape(product([batch, *sizes]), channels)
    for corner in itertools.product(*taps):
        row, weight = images, None
        for (index, factor), size in zip(corner, sizes, strict=True):
            row = row * size + index
            weight = factor if weight is None else weight * factor
        pixels = op.Gather(rows, row)
        yield pixels if weight is None else pixels * weight.unsqueeze(-1)


def interpolate(x: Expr, images: Expr, taps: Sequence[list[Tap]]) -> Expr:
    first, *rest = weighted_pixels(x, images, taps)
    return sum(rest, first)


def reflected(index: Expr, size: Size, align_corners: bool) -> Expr:
    """Mirrored about the edge pixels' centres with `align_corners`, else their outer edges."""
    op, repeats = index.op, int(not align_corners)
    period = op.Max(op.vector(2 * (size - 1 + repeats)), 1)
    index = op.Max(index, -repeats - index)
    index = index - index / period * period
    return op.Min(index, period - repeats - index)
