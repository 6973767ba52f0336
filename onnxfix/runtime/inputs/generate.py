"""Makes input values that suit their use in the graph."""

import math
from typing import Literal

import numpy as np
import onnx_ir as ir

from onnxfix.errors import InputError
from onnxfix.graph import Array
from onnxfix.runtime.inputs.samples import Feeds
from onnxfix.runtime.inputs.usage import Usage, usages
from onnxfix.settings import Shapes

MAX_GENERATED_ELEMENTS = 1 << 27

Style = Literal["varied", "small", "ones"]
STYLES: tuple[Style, ...] = ("varied", "small", "ones")
"""From the most telling integers to those that are most likely to be valid."""


def generate(
    model: ir.Model, shapes: Shapes, seed: int, style: Style = "varied", most: float = math.inf
) -> Feeds:
    """Floats are N(0, 1) for an even seed and within (0, 1), like pixels, for an odd one.

    An input with more than `most` elements is all zeros, and takes no memory.
    """
    rng = np.random.default_rng(seed)
    feeds = {}
    for usage in usages(model, shapes):
        name, shape, dtype = usage.name, usage.shape, usage.dtype
        if math.prod(shape) > most:
            feeds[name] = np.broadcast_to(np.zeros((), dtype.numpy()), shape)
            continue
        if math.prod(shape) > MAX_GENERATED_ELEMENTS:
            raise InputError(
                f"input {name!r} of shape {list(shape)} is over the {MAX_GENERATED_ELEMENTS:,} "
                "elements that onnxfix generates; pass --inputs or a smaller --shape"
            )
        if dtype == ir.DataType.STRING:
            feeds[name] = np.full(shape, "text", object)
        elif usage.holds_image_size and style == "varied":
            feeds[name] = np.asarray(rng.integers(8, 49, shape)).astype(dtype.numpy())
        elif usage.is_mask and style != "ones":
            feeds[name] = padded_mask(shape, rng).astype(dtype.numpy())
        elif dtype.is_floating_point():
            floats = rng.uniform(0.01, 1, shape) if seed % 2 else rng.standard_normal(shape)
            feeds[name] = np.asarray(floats).astype(dtype.numpy())
            if usage.is_screened:
                feeds[name].flat[:3] = (np.inf, np.nan, -np.inf)
        elif dtype == ir.DataType.BOOL:
            feeds[name] = np.asarray(rng.random(shape) < 0.5 if shape else seed % 2 == 0)
        else:
            feeds[name] = np.asarray(integers(usage, rng, style)).astype(dtype.numpy())
    return feeds


def integers(usage: Usage, rng: np.random.Generator, style: Style = "varied") -> Array:
    shape, dtype = usage.shape, usage.dtype
    if style != "varied":
        return np.asarray(rng.integers(int(style == "ones"), 2, shape))
    if (longest := usage.longest_sequence) is not None:
        return np.maximum(longest - np.arange(shape[0]), 1)
    if usage.is_index:
        return np.asarray(rng.integers(0, usage.table_size or 1, shape))
    if usage.is_count:
        return np.asarray(rng.integers(1, 5, shape))
    if dtype in (ir.DataType.UINT8, ir.DataType.INT8):
        return np.asarray(rng.integers(int(dtype.min), int(dtype.max) + 1, shape))
    return np.asarray(rng.integers(-4 if dtype.is_signed() else 0, 12, shape))


def padded_mask(shape: tuple[int, ...], rng: np.random.Generator) -> Array:
    """Each row is ones, then up to half padding."""
    length = shape[-1]
    kept = rng.integers(max(length // 2, 1), max(length, 2), (*shape[:-1], 1))
    return np.arange(length) < kept
