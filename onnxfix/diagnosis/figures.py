"""Gathers what the HTML report draws."""

import math
from collections.abc import Mapping

import onnx_ir as ir

from onnxfix.graph import Array, operator
from onnxfix.results.figures import Images, Point
from onnxfix.runtime.inputs.samples import Tensors

_MAX_IMAGES = 4
_SIDES = range(16, 16385)
_CHANNELS = (1, 3, 4)
_SHOWN_SIDE = 384


def points(
    graph: ir.Graph, peaks: Mapping[str, float], errors: Mapping[str, float]
) -> tuple[Point, ...]:
    return tuple(
        Point(position, name, operator(node), peaks.get(name), errors.get(name))
        for position, node in enumerate(graph)
        for name in (value.name or "" for value in node.outputs if _is_charted(value))
        if name in peaks or name in errors
    )


def _is_charted(value: ir.Value) -> bool:
    """Integers inside the graph are mostly shapes, which no precision changes."""
    return value.dtype is None or value.dtype.is_floating_point() or value.is_graph_output()


def images(expected: Tensors, actual: Mapping[str, Array | None]) -> tuple[Images, ...]:
    found = []
    for name, want in expected.items():
        got = actual.get(name)
        if got is not None and got.shape == want.shape and (image := _image(want)) is not None:
            found.append(Images(name, image, _image(got)))
    return tuple(found[:_MAX_IMAGES])


def _image(array: Array) -> Array | None:
    """The first of a batch in NCHW or NHWC, as height x width x channels."""
    if array.ndim not in (3, 4) or array.dtype.kind not in "biuf" or array.size == 0:
        return None
    first = array[0] if array.ndim == 4 else array
    if array.ndim == 3 and array.dtype.kind == "f" and 3 not in first.shape:
        return None  # more likely a sequence of features
    for image in (first.transpose(1, 2, 0), first):
        height, width, channels = image.shape
        if channels in _CHANNELS and height in _SIDES and width in _SIDES:
            step = math.ceil(max(height, width) / _SHOWN_SIDE)
            return image[::step, ::step, :3].astype("float32")
    return None
