"""Q8 with slice ranges, from bucket rows of halves. It has to be right, not fast."""

import numpy as np
from numba import njit

from effort.formats import Q8
from effort.io.arrays import F32, INFINITY, Tensors

_MAGNITUDES = (np.arange(INFINITY >> 3, dtype=np.uint16) << 3).view(np.float16).astype(np.float64)


@njit(nogil=True, cache=True)
def _pick_outliers(rows: np.ndarray, above: int, below: int, columns: np.ndarray) -> None:
    for row in range(len(rows)):
        taken = 0
        for high in (True, False):
            for column in range(rows.shape[1]):
                size = (rows[row, column] & 0x7FFF) >> 3
                if taken < columns.shape[1] and (size > above if high else size < below):
                    columns[row, taken] = column
                    taken += 1


def quantize(rows: np.ndarray, out: Tensors) -> None:
    """Fill `out`, whose stats hold the means already. A slice has few magnitudes: use tables."""
    per_slice = len(rows) // Q8.size
    for rank in range(Q8.size):
        span = slice(rank * per_slice, (rank + 1) * per_slice)
        bits = rows[span]
        sizes = (bits & 0x7FFF) >> 3
        places = np.array([1, 5, 95, 98]) * (sizes.size - 1) // 100
        p1, p5, p95, p98 = np.bincount(sizes.ravel()).cumsum().searchsorted(places, side="right")
        low = _MAGNITUDES[p5]
        step = float(np.float16((_MAGNITUDES[p95] - low) / 16))
        codes = ((_MAGNITUDES - low) // (step or np.inf)).clip(0, 15).astype(np.uint8)
        out["buckets"][span] = bits >> 8 & 0x80 | codes[sizes] << 3 | bits & 7
        out["bucket.stats"][span, :2] = out["sliceStats"][rank] = np.array([low, step], F32)

        columns = np.full((per_slice, out["outliers"].shape[1] // 2), -1)
        _pick_outliers(bits, p98, p1, columns)
        picked = np.take_along_axis(bits, columns, 1)
        lost = (_MAGNITUDES - low - step * codes)[(picked & 0x7FFF) >> 3]
        residuals = (np.where(picked & 0x8000, -lost, lost) + 0.0).astype(np.float16)
        out["outliers"][span, ::2] = np.where(columns < 0, 0, residuals.view(np.uint16))
        out["outliers"][span, 1::2] = np.where(columns < 0, 0, columns * Q8.size + (picked & 7))
