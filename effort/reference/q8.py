"""Q8: each ranked weight as a sign, one of 16 levels and a position."""

import numpy as np

from effort.formats import Q8, Matrix
from effort.io.arrays import Tensors
from effort.reference.halves import MAGNITUDE, SIGN, round_units, units
from effort.reference.ordered import get_probes, make_stats, rank_buckets, spread

Q8_MAGNITUDE = 0x7FF8  # without the position bits
TOP_CODE = 15


def encode(halves: np.ndarray, fmt: Q8) -> Tensors:
    return quantize(rank_buckets(halves, fmt.size), fmt) | {"probes": get_probes(halves)}


def find_percentile(rows: np.ndarray, percent: int) -> np.ndarray:
    """The magnitude at a percentile of each of Q8's slices."""
    ordered = np.sort((rows & Q8_MAGNITUDE).reshape(Q8.size, -1), axis=1, kind="stable")
    return ordered[:, percent * (ordered.shape[1] - 1) // 100]


def quantize(rows: np.ndarray, fmt: Q8) -> Tensors:
    """Turn bucket rows of size 8 into Q8's tensors."""
    pairs = fmt.outlier_count(rows.shape[1] * fmt.size)
    by_slice = fmt.ranges == "slice"
    low, step, columns = (slice_ranges if by_slice else row_ranges)(rows, pairs)
    buckets, outliers = extract(rows, low, step, columns, nearest=not by_slice)
    mean = make_stats(rows, Q8_MAGNITUDE)
    stats = np.stack([low, step, mean, mean], axis=1).view(np.float16)
    tensors = {"buckets": buckets, "bucket.stats": stats, "outliers": outliers}
    if by_slice:
        tensors["sliceStats"] = stats[:: len(rows) // fmt.size, :2].astype(np.float32)
    return tensors


def row_ranges(rows: np.ndarray, pairs: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Each row's `min`, `step` and outlier columns, -1 where a pair is unused.

    The outliers are the largest magnitudes, largest first, equal ones by rising column. The
    levels are the middles of 16 equal cells that span the rest.
    """
    magnitudes = rows & Q8_MAGNITUDE
    used = min(pairs, rows.shape[1] - 1)
    order = np.argsort(MAGNITUDE - magnitudes, axis=1, kind="stable")
    smallest = units(magnitudes.min(axis=1))
    span = units(magnitudes[np.arange(len(rows)), order[:, used]]) - smallest
    columns = np.full((len(rows), pairs), -1)
    columns[:, :used] = order[:, :used]
    return round_units(32 * smallest + span, 32), round_units(span, 16), columns


def slice_ranges(rows: np.ndarray, pairs: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """As `row_ranges`, by the original's scheme: from the percentiles of whole slices.

    The outliers are those above the 98th percentile, then those below the 1st, by column.
    """
    p1, p5, p95, p98 = (
        np.repeat(find_percentile(rows, percent), len(rows) // Q8.size)
        for percent in (1, 5, 95, 98)
    )
    magnitudes = rows & Q8_MAGNITUDE
    above, below, inside = np.arange(3, dtype=np.uint8)
    kind = np.select([magnitudes > p98[:, None], magnitudes < p1[:, None]], [above, below], inside)
    order = np.argsort(kind, axis=1, kind="stable")[:, :pairs]
    columns = np.full((len(rows), pairs), -1)
    columns[:, : order.shape[1]] = np.where(np.take_along_axis(kind, order, 1) < inside, order, -1)
    return p5, round_units(units(p95) - units(p5), 16), columns


def extract(
    rows: np.ndarray, low: np.ndarray, step: np.ndarray, columns: np.ndarray, nearest: bool
) -> tuple[np.ndarray, np.ndarray]:
    """Q8's bytes and outlier pairs. A code is the `nearest` level, ties up, or the one below."""
    width = units(step)[:, None]
    above_low = units(rows & Q8_MAGNITUDE) - units(low)[:, None]
    codes = (2 * above_low + (width if nearest else 0)) // np.maximum(2 * width, 1)
    codes = np.where(width > 0, codes.clip(0, TOP_CODE), 0).astype(np.uint8)
    buckets = ((rows & SIGN) >> 8 | codes << 3 | rows & 7).astype(np.uint8)

    at = np.arange(len(rows))[:, None], columns
    lost = above_low[at] - width * codes[at]
    residuals = round_units(np.where(rows[at] & SIGN, -lost, lost))  # a zero is never -0
    outliers = np.stack([residuals, columns * Q8.size + (rows[at] & 7)], axis=2)
    outliers[columns < 0] = 0
    return buckets, outliers.astype(np.uint16).reshape(len(rows), -1)


def decode_rows(matrix: Matrix, rows: np.ndarray) -> np.ndarray:
    stored, outliers = matrix.tensors["buckets"][rows], matrix.tensors["outliers"][rows]
    stats = matrix.tensors["bucket.stats"][rows].astype(np.float32)
    levels = stats[:, :1] + stats[:, 1:2] * (stored >> 3 & TOP_CODE)
    wide = spread(matrix, np.where(stored & 0x80, -levels, levels), stored % Q8.size)
    each = np.arange(len(rows))[:, None]
    np.add.at(wide, (each, outliers[:, 1::2]), outliers[:, ::2].view(np.float16))
    return wide
