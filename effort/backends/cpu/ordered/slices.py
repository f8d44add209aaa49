"""Q8 with slice ranges, from bucket rows of halves. It has to be right, not fast."""

import numpy as np

from effort.backends.cpu.flow import Pointer, Variable, loop, when
from effort.backends.cpu.native import Kernel, Task
from effort.backends.cpu.simd import Vec
from effort.formats import Q8
from effort.io.arrays import F32, INFINITY, Tensors

_MAGNITUDES = (np.arange(INFINITY >> 3, dtype=np.uint16) << 3).view(np.float16).astype(np.float64)


@Kernel
def _pick_outliers(
    _: Task, rows: Pointer, count: Vec, n: Vec, above: Vec, below: Vec, columns: Pointer, pairs: Vec
) -> None:
    for row in loop(count):
        taken = Variable(0)
        for high in (True, False):
            for column in loop(n):
                size = (rows[row * n + column] & 0x7FFF) >> 3
                with when((taken.value < pairs) & (size > above if high else size < below)):
                    columns[row * pairs + taken.value] = column
                    taken.value += 1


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
        _pick_outliers(bits, *bits.shape, p98, p1, columns, columns.shape[1]).run()
        picked = np.take_along_axis(bits, columns, 1)
        lost = (_MAGNITUDES - low - step * codes)[(picked & 0x7FFF) >> 3]
        residuals = (np.where(picked & 0x8000, -lost, lost) + 0.0).astype(np.float16)
        out["outliers"][span, ::2] = np.where(columns < 0, 0, residuals.view(np.uint16))
        out["outliers"][span, 1::2] = np.where(columns < 0, 0, columns * Q8.size + (picked & 7))
