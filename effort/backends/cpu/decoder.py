"""Bucket tensors back to a dense matrix, fast enough for whole models."""

import numpy as np
from numba import njit

from effort.backends.cpu.halves import half_value
from effort.formats import Q8, Matrix
from effort.io.arrays import U16


@njit(nogil=True, cache=True)
def _spread_fp16(buckets: np.ndarray, columns: np.ndarray) -> None:
    for i, column in enumerate(columns):
        for row in range(i, len(buckets), len(columns)):
            for bucket, bits in enumerate(buckets[row]):
                column[np.uint64(16 * bucket + (bits & 15))] += half_value(bits)


@njit(nogil=True, cache=True)
def _spread_q8(
    buckets: np.ndarray, stats: np.ndarray, outliers: np.ndarray, columns: np.ndarray
) -> None:
    levels = np.empty(32, np.float32)  # by sign and code
    for i, column in enumerate(columns):
        for row in range(i, len(buckets), len(columns)):
            for code in range(16):
                level = half_value(stats[row, 0]) + half_value(stats[row, 1]) * np.float32(code)
                levels[code], levels[16 + code] = level, -level
            for bucket, byte in enumerate(buckets[row]):
                column[np.uint64(8 * bucket + (byte & 7))] += levels[byte >> 3]
            for pair in range(0, outliers.shape[1], 2):
                output = min(outliers[row, pair + 1], len(column) - 1)  # even from a damaged file
                column[output] += half_value(outliers[row, pair])


def decode(matrix: Matrix) -> np.ndarray:
    """fp32 `[out, in]`, as a view of its transpose."""
    columns = np.zeros((matrix.inputs, matrix.outputs), np.float32)
    tensors = matrix.tensors
    if isinstance(matrix.format, Q8):
        stats = tensors["bucket.stats"].view(U16)
        _spread_q8(tensors["buckets"], stats, tensors["outliers"], columns)
    else:
        _spread_fp16(tensors["buckets"].view(U16), columns)
    return columns.T
