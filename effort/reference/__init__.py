"""The specification in NumPy: encode stage by stage, decode, and multiply.

Halves travel between the stages as uint16 bit patterns. Magnitudes order as their bits do, and
each is a whole number of units of 2^-24, so all arithmetic is exact until its one rounding.
"""

import numpy as np

from effort.errors import NonFiniteError
from effort.formats import Q8, Format, Matrix, probe_coordinates, selection
from effort.io.arrays import Tensors, to_float32

SIGN = 0x8000
MAGNITUDE = 0x7FFF
Q8_MAGNITUDE = 0x7FF8  # without the position bits
TOP_CODE = 15


def encode(weights: np.ndarray, fmt: Format) -> Tensors:
    """The bucket tensors of an `[out, in]` matrix in bf16, fp16 or fp32."""
    fmt.check_shape(*weights.shape)
    halves = to_half(weights)
    values, indices = sort_abs(*prepare_vals_idxs(halves))
    rows = bucketize(pre_bucketize(values, indices, fmt.size))
    if isinstance(fmt, Q8):
        tensors = quantize(rows, fmt)
    else:
        stats = np.repeat(make_stats(rows, MAGNITUDE)[:, None], 4, axis=1)
        tensors = {"buckets": rows.view(np.float16), "bucket.stats": stats.view(np.float16)}
    tensors["probes"] = get_probes(halves)
    return {name: tensors[name] for name in fmt.specs(*weights.shape)}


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


def get_probes(halves: np.ndarray) -> np.ndarray:
    return halves[probe_coordinates(*halves.shape)]


def prepare_vals_idxs(halves: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Transpose to `[in, out]`, and put each value's output index beside it."""
    values = np.ascontiguousarray(halves.view(np.uint16).T)
    return values, np.tile(np.arange(len(halves), dtype=np.uint16), (len(values), 1))


def sort_abs(values: np.ndarray, indices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Sort each row by falling magnitude. Equal magnitudes keep their order."""
    order = np.argsort(MAGNITUDE - (values & MAGNITUDE), axis=1, kind="stable")
    return np.take_along_axis(values, order, 1), np.take_along_axis(indices, order, 1)


def pre_bucketize(values: np.ndarray, indices: np.ndarray, size: int) -> np.ndarray:
    """Deal each sorted row into its buckets, `[in, n, size]`, and write the position bits."""
    stamped = values - values % size + indices % size
    order = np.argsort(indices // size, axis=1, kind="stable")
    return np.take_along_axis(stamped, order, 1).reshape(len(values), -1, size)


def bucketize(dealt: np.ndarray) -> np.ndarray:
    """Transpose to bucket rows, `[size * in, n]`: all of rank 0, then all of rank 1, and on."""
    return np.ascontiguousarray(dealt.transpose(2, 0, 1)).reshape(-1, dealt.shape[1])


def make_stats(rows: np.ndarray, magnitude_mask: int) -> np.ndarray:
    """Each bucket row's mean magnitude."""
    return round_units(units(rows & magnitude_mask).sum(axis=1), rows.shape[1])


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
    """What the given bucket rows hold, each spread over all outputs: fp32 `[len(rows), out]`."""
    size = matrix.format.size
    stored = matrix.tensors["buckets"][rows]
    if isinstance(matrix.format, Q8):
        stats = matrix.tensors["bucket.stats"][rows].astype(np.float32)
        levels = stats[:, :1] + stats[:, 1:2] * (stored >> 3 & TOP_CODE)
        values, positions = np.where(stored & 0x80, -levels, levels), stored % size
        outliers = matrix.tensors["outliers"][rows]
    else:
        values, positions = stored, stored.view(np.uint16) % size
        outliers = np.empty((len(rows), 0), np.uint16)
    spread = np.zeros((len(rows), matrix.outputs), np.float32)
    each = np.arange(len(rows))[:, None]
    spread[each, np.arange(0, matrix.outputs, size) + positions] = values
    np.add.at(spread, (each, outliers[:, 1::2]), outliers[:, ::2].view(np.float16))
    return spread


def decode(matrix: Matrix | Tensors) -> np.ndarray:
    """The fp32 `[out, in]` matrix that bucket tensors stand for."""
    if not isinstance(matrix, Matrix):
        matrix = Matrix.whole(matrix)
    columns = np.zeros((matrix.inputs, matrix.outputs), np.float32)
    for rank in range(matrix.ranks):
        columns += decode_rows(matrix, rank * matrix.inputs + np.arange(matrix.inputs))
    return columns.T


def select_rows(matrix: Matrix, x: np.ndarray, effort: float) -> np.ndarray:
    """The bucket rows to read for one input vector, rising.

    The cutoff is the highest bin that lets enough rows through. Bin 0 holds the scores of
    zero, which are read only when every loaded row is wanted.
    """
    means = matrix.tensors["bucket.stats"][:, 3].astype(np.float32)
    wanted = selection.rows_wanted(effort, matrix.format.size * matrix.inputs)
    if wanted >= len(means):
        return np.arange(len(means))
    scores = np.abs(means * np.tile(x.astype(np.float32), matrix.ranks))
    bins = (scores.view(np.int32) >> selection.BIN_SHIFT) - selection.FIRST_BIN
    bins = bins.clip(0, selection.BINS - 1)
    cutoff = max(np.sort(bins)[-wanted], 1)
    return np.flatnonzero(bins >= cutoff)


def bucket_mul(matrix: Matrix, x: np.ndarray, effort: float) -> np.ndarray:
    """`W @ x` for one vector, from the share `effort` of the bucket rows."""
    rows = select_rows(matrix, x, effort)
    y = np.zeros(matrix.outputs, np.float64)
    for start in range(0, len(rows), 1024):
        some = rows[start : start + 1024]
        y += x[some % matrix.inputs].astype(np.float64) @ decode_rows(matrix, some)
    return y.astype(np.float32)
