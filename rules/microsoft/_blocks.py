"""Weights of 2, 4 or 8 bits, packed into bytes."""

import numpy as np

from onnxfix.graph import Array
from onnxfix.rewrite import Declined


def unpack(data: Array, bits: int) -> Array:
    """Splits each byte of the last axis into its codes, lowest bits first."""
    if bits not in (2, 4, 8) or data.dtype != np.uint8:
        raise Declined("only weights of 2, 4 or 8 bits in uint8 have a rewrite")
    fields = (data[..., None] >> np.arange(0, 8, bits, dtype=np.uint8)) & np.uint8(2**bits - 1)
    return fields.reshape(*data.shape[:-1], -1).astype(np.int16)
