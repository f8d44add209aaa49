"""The rule by which every `bucket_mul` turns an effort into a set of rows.

A row's score is its input times the size of its weights, multiplied in fp32. Scores are
binned by their leading bits, 32 bins to an octave from 2^-80 up, so every back end draws the line
at the same place and flushed denormals cannot move it.
"""

import math

import numpy as np

from effort.errors import EffortError

BINS = 4096
BIN_SHIFT = 18  # keeps the exponent and five mantissa bits
FIRST_BIN = (127 - 80) << 5

_NUMBERS = (int, float, np.integer, np.floating)


def bins(scores: np.ndarray) -> np.ndarray:
    return ((np.abs(scores).view(np.int32) >> BIN_SHIFT) - FIRST_BIN).clip(0, BINS - 1)


def check_effort(effort: object) -> float:
    if isinstance(effort, bool) or not isinstance(effort, _NUMBERS) or not 0 < effort <= 1:
        raise EffortError(f"effort must be a number above 0 and at most 1, not {effort!r:.40}")
    return float(effort)


def rows_wanted(effort: float, rows: int) -> int:
    """How many of a matrix's rows to read. `rows` counts every rank, loaded or not."""
    return math.ceil(check_effort(effort) * rows)
