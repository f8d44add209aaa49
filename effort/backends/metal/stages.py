"""One function for each of the encoder's kernels. All are lazy, and halves travel as uint16."""

import math
from typing import NamedTuple

import mlx.core as mx

from effort.backends.metal.kernel import LANES, SIMDS, THREADS, ceil_div, launch
from effort.formats import MAX_PROBES, Q8
from effort.io.arrays import BF16, F16, F32, Shape

SOURCE_TYPES = (BF16, F16, F32)  # numbered as in common.h
PERCENTS = (1, 5, 95, 98)


class Weights(NamedTuple):
    """Source weights as 16-bit words, so that one compile serves every type."""

    words: mx.array
    shape: Shape
    source: int


def to_half(weights: Weights) -> list[mx.array]:
    """The halves, and peaks whose largest is the largest magnitude among them."""
    count = math.prod(weights.shape)
    groups = ceil_div(count, 8 * THREADS)
    outputs = [(weights.shape, mx.uint16), ((groups * SIMDS,), mx.uint32)]
    return launch("toHalf", [weights.words], (count, weights.source), outputs, (groups,))


def get_probes(weights: Weights) -> mx.array:
    outputs, inputs = weights.shape
    count = min(inputs, MAX_PROBES)
    in_a_row = count // outputs if count == MAX_PROBES and count % outputs == 0 else 1
    sizes = (outputs, inputs, weights.source, count, in_a_row)
    groups = (ceil_div(count, THREADS),)
    return launch("getProbes", [weights.words], sizes, [((count,), mx.uint16)], groups)[0]


def rank_buckets(weights: Weights, size: int) -> list[mx.array]:
    """The bucket rows, their means four times over, and peaks as `to_half` gives them."""
    outputs, inputs = weights.shape
    groups = ceil_div(inputs, THREADS // size)
    results = [
        ((size * inputs, outputs // size), mx.uint16),
        ((size * inputs, 4), mx.uint16),
        ((groups * SIMDS,), mx.uint32),
    ]
    sizes = (outputs, inputs, weights.source)
    return launch("rankBuckets", [weights.words], sizes, results, (groups,), SIZE=size)


def prepare_vals_idxs(halves: mx.array) -> list[mx.array]:
    outputs, inputs = halves.shape
    results = [((inputs, outputs), mx.uint16)] * 2
    groups = (ceil_div(inputs, LANES), ceil_div(outputs, LANES))
    return launch("prepareValsIdxs", [halves], (outputs, inputs), results, groups)


def sort_abs(values: mx.array, indices: mx.array) -> list[mx.array]:
    inputs, outputs = values.shape
    both, results = [values, indices], [(values.shape, mx.uint16)] * 2
    for shift in (0, 5, 10):
        both = launch("sortAbs", both, (outputs, shift), results, (inputs,), threads=64)
    return both


def pre_bucketize(values: mx.array, indices: mx.array, size: int) -> mx.array:
    inputs, outputs = values.shape
    dealt = ((inputs, outputs // size, size), mx.uint16)
    return launch("preBucketize", [values, indices], (outputs, size), [dealt], (inputs,), LANES)[0]


def bucketize(dealt: mx.array) -> mx.array:
    inputs, n, size = dealt.shape
    rows, groups = ((size * inputs, n), mx.uint16), (ceil_div(inputs * n, THREADS),)
    return launch("bucketize", [dealt], (inputs * n, size), [rows], groups)[0]


def make_stats(rows: mx.array, size: int) -> mx.array:
    """Each row's mean, four times over."""
    count, n = rows.shape
    return launch("makeStats", [rows], (n, size), [((count, 4), mx.uint16)], (count // SIMDS,))[0]


def find_percentile(rows: mx.array) -> mx.array:
    """`[8, 4]`: each slice's magnitudes at `PERCENTS`."""
    count = rows.size // Q8.size
    sizes = (count, *(percent * (count - 1) // 100 for percent in PERCENTS))
    return launch("findPercentile", [rows], sizes, [((Q8.size, 4), mx.uint16)], (Q8.size,))[0]


def _stored(pairs: int) -> int:
    """Metal has no empty buffers, so a row without outliers gets one unused pair."""
    return max(pairs, 1)


def _range_outputs(rows: mx.array, pairs: int) -> list[tuple[Shape, mx.Dtype]]:
    return [((len(rows), 2), mx.uint16), ((len(rows), _stored(pairs)), mx.int32)]


def _q8_outputs(rows: mx.array, pairs: int) -> list[tuple[Shape, mx.Dtype]]:
    stats, outliers = (len(rows), 4), (len(rows), 2 * _stored(pairs))
    return [(rows.shape, mx.uint8), (stats, mx.uint16), (outliers, mx.uint16)]


def row_ranges(rows: mx.array, pairs: int) -> list[mx.array]:
    """Each row's `min, step`, and its outliers' columns."""
    count, n = rows.shape
    sizes = (n, _stored(pairs), min(pairs, n - 1))
    return launch("rowRanges", [rows], sizes, _range_outputs(rows, pairs), (count // SIMDS,))


def slice_ranges(rows: mx.array, percentiles: mx.array, pairs: int) -> list[mx.array]:
    """As `row_ranges`, from what `find_percentile` gives."""
    count, n = rows.shape
    sizes, groups = (n, _stored(pairs), pairs, count // Q8.size), (ceil_div(count, THREADS),)
    return launch("sliceRanges", [rows, percentiles], sizes, _range_outputs(rows, pairs), groups)


def extract(
    rows: mx.array, means: mx.array, ranges: mx.array, columns: mx.array, nearest: bool
) -> list[mx.array]:
    """Q8's buckets, stats and outliers."""
    (count, n), pairs = rows.shape, columns.shape[1]
    inputs, sizes = [rows, means, ranges, columns], (n, pairs, int(nearest))
    return launch("extract", inputs, sizes, _q8_outputs(rows, pairs), (count // SIMDS,))


def quantize_rows(rows: mx.array, means: mx.array, pairs: int) -> list[mx.array]:
    """`row_ranges` and `extract` in one launch."""
    count, n = rows.shape
    sizes, outputs = (n, _stored(pairs), min(pairs, n - 1)), _q8_outputs(rows, pairs)
    return launch("quantizeRows", [rows, means], sizes, outputs, (count // SIMDS,))
