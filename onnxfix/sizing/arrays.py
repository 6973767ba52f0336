"""Whether an array suits an input."""

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from onnxfix.errors import InputError
from onnxfix.graph import Array, dims


def check_shape(value: ir.Value, shape: Sequence[int], origin: str) -> None:
    wanted = dims(value)
    if wanted is not None and (
        len(wanted) != len(shape)
        or any(size not in (None, given) for size, given in zip(wanted, shape, strict=True))
    ):
        raise InputError(
            f"{origin}: {value.name!r} has shape {list(shape)}, and the model takes {value.shape}"
        )


def converted(array: Array, value: ir.Value, origin: str) -> Array:
    """Floats may be rounded to the input's type. Anything else must survive unchanged."""
    if value.dtype is None or value.dtype == ir.DataType.STRING:
        return array
    if array.dtype.kind in "biuf" or array.dtype == value.dtype.numpy():
        with np.errstate(all="ignore"):
            converted = array.astype(value.dtype.numpy(), copy=False)
        if value.dtype.is_floating_point():
            fits = np.array_equal(np.isfinite(converted), np.isfinite(array))
        else:
            fits = np.array_equal(converted, array)
        if fits:
            return converted
    raise InputError(
        f"{origin}: {value.name!r} holds {array.dtype} values that the model's "
        f"{value.dtype.numpy()} input cannot"
    )
