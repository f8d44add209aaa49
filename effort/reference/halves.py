"""fp16 values as uint16 bit patterns.

Magnitudes order as their bits do, and each is a whole number of units of 2^-24, so sums of them
are exact until their one rounding.
"""

import numpy as np

from effort.errors import NonFiniteError
from effort.io.arrays import to_float32

SIGN = 0x8000
MAGNITUDE = 0x7FFF


def to_half(weights: np.ndarray) -> np.ndarray:
    """Round to fp16, ties to even. Position bits would turn an infinity into a NaN."""
    with np.errstate(over="ignore", invalid="ignore"):
        halves = to_float32(weights).astype(np.float16)
    if not np.isfinite(halves).all():
        raise NonFiniteError
    return halves


def units(bits: np.ndarray) -> np.ndarray:
    """Halves as whole numbers of 2^-24."""
    return (bits.view(np.float16).astype(np.float64) * 2**24).astype(np.int64)


def round_units(count: np.ndarray, divisor: int = 1) -> np.ndarray:
    """The bits of the half nearest to `count / divisor` units, ties to even.

    Counts stay below 2^53, where a float64 quotient cannot land on a tie that it is not.
    """
    return (count / divisor / 2**24).astype(np.float16).view(np.uint16)
