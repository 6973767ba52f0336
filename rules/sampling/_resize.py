"""What a Resize does to each axis, however its inputs and attributes say it."""

import functools
from dataclasses import dataclass

import onnx_ir as ir

from onnxfix.graph import Builder, Expr, attribute, constant, scalar
from onnxfix.graph.operators.resizing import (
    kept_axes,
    listed_axes,
    scales_of,
    sizes_of,
    transformation,
)

from .._lib import FLOAT, INT64, Size, folded, iota, real
from .._lib.resampling import source_positions


@dataclass(frozen=True)
class Stretch:
    """One resized axis. Floats are float32 tensors of shape [1], to round as a runtime's do."""

    axis: int
    size: Size
    new_size: Size
    scale: Expr
    crop: tuple[Expr, Expr] | None

    @property
    def known_scale(self) -> float | None:
        array = constant(self.scale.value)
        return None if array is None else float(array.item())

    def positions(self, mode: str) -> Expr:
        """Where in the input each pixel of the output lies, by coordinate_transformation_mode."""
        op = self.scale.op
        index = iota(op, self.new_size).cast(FLOAT)
        size, new_size = real(op, self.size), real(op, self.new_size)
        return source_positions(mode, index, size, new_size, self.scale, self.crop)


def stretches(node: ir.Node, op: Builder) -> list[Stretch]:
    """The axes that the node may change."""
    x, axes, kept = op.input(0), listed_axes(node), kept_axes(node)
    sizes = [x.dim(axis) for axis in axes]
    new_sizes, scales = _targets(node, op, sizes)
    inferred = node.outputs[0].shape
    found = []
    for position, axis in enumerate(axes):
        crop = _crop(node, op, position, len(axes))
        if axis in kept and crop is None:
            continue
        new_size = new_sizes[position]
        if (array := constant(op.vector(new_size).value)) is not None:
            new_size = int(array.item())
        elif inferred is not None and sizes_of(node) and isinstance(known := inferred[axis], int):
            new_size = known
        scale = scales[position] if scales else real(op, new_size) / real(op, sizes[position])
        stretch = Stretch(axis, sizes[position], new_size, folded(scale), crop or _whole(node, op))
        if stretch.known_scale != 1 or crop is not None:
            found.append(stretch)
    return found


def _targets(node: ir.Node, op: Builder, sizes: list[Size]) -> tuple[list[Size], list[Expr] | None]:
    """The new sizes, and the scales unless they are just the ratios of the sizes."""
    given = op(sizes_of(node) or scales_of(node))
    entries = [op.Gather(given, [position]) for position in range(len(sizes))]
    lengths = [real(op, size) for size in sizes]
    if sizes_of(node) is None:
        pairs = zip(entries, lengths, strict=True)
        return [op.Floor(scale * length).cast(INT64) for scale, length in pairs], entries
    policy = attribute(node, "keep_aspect_ratio_policy", "stretch")
    if policy == "stretch":
        return list(entries), None
    ratios = [entry.cast(FLOAT) / length for entry, length in zip(entries, lengths, strict=True)]
    scale = functools.reduce(op.Min if policy == "not_larger" else op.Max, ratios)
    return [op.Floor(scale * length + 0.5).cast(INT64) for length in lengths], [scale] * len(sizes)


def _crop(node: ir.Node, op: Builder, position: int, count: int) -> tuple[Expr, Expr] | None:
    """The start and end of the region on one axis; None when that is all of it."""
    if transformation(node) != "tf_crop_and_resize":
        return None
    roi = op.input("roi").cast(FLOAT)
    start, end = (folded(op.Gather(roi, [entry])) for entry in (position, position + count))
    return None if (scalar(start.value), scalar(end.value)) == (0, 1) else (start, end)


def _whole(node: ir.Node, op: Builder) -> tuple[Expr, Expr] | None:
    if transformation(node) != "tf_crop_and_resize":
        return None
    return op.constant([0], FLOAT), op.constant([1], FLOAT)
