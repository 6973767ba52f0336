"""What several families of rules share."""

from .arrays import Combine, filled, from_start, remainder, swap_axes, true_first, true_positions
from .numbers import FLOAT, INT32, INT64, UINT8, as_weight, extreme, folded, in_float, widened
from .sizes import (
    Size,
    along,
    as_scalar,
    at_least,
    clamp,
    inside,
    iota,
    product,
    quotient,
    real,
    shaped_like,
)
