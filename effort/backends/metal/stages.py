"""One function for each kernel of the FP16 and Q8 encoders. Halves travel as uint16."""

import math
from typing import Any, NamedTuple

import mlx.core as mx

from effort.backends.metal.kernel import LANES, SIMDS, THREADS, ceil_div, constants, launch
from effort.formats import MAX_PROBES, Q8
from effort.io.arrays import BF16, F16, F32, Shape

SOURCE_TYPES = (BF16, F16, F32)  # numbered as in common.h
PERCENTS = (1, 5, 95, 98)  # slice ranges span the middle two, and outliers lie past the others
HALVES_PER_THREAD = 8  # as in toHalf.metal
SORT_THREADS, SORT_SHIFTS = 64, (0, 5, 10)  # as in sortAbs.metal: 15 bits, five at a time


class Weights(NamedTuple):
    """Source weights as 16-bit words, so that one compile serves every type."""

    words: mx.array
    shape: Shape
    source: int

    @property
    def sizes(self) -> dict[str, Any]:
        outputs, inputs = self.shape
        return {"outputs": outputs, "inputs": inputs, "source": self.source}


def to_half(weights: Weights) -> list[mx.array]:
    """The halves, and peaks whose largest is the largest magnitude among them."""
    count = math.prod(weights.shape)
    groups = ceil_div(count, HALVES_PER_THREAD * THREADS)
    outputs = [(weights.shape, mx.uint16), ((groups * SIMDS,), mx.uint32)]
    return launch("toHalf", [weights.words], outputs, (groups,), count=count, source=weights.source)


def get_probes(weights: Weights) -> mx.array:
    outputs, inputs = weights.shape
    count = min(inputs, MAX_PROBES)
    in_a_row = count // outputs if count == MAX_PROBES and count % outputs == 0 else 1
    sizes = {**weights.sizes, "count": count, "in_a_row": in_a_row}
    groups = (ceil_div(count, THREADS),)
    return launch("getProbes", [weights.words], [((count,), mx.uint16)], groups, **sizes)[0]


def rank_buckets(weights: Weights, size: int) -> list[mx.array]:
    """The bucket rows, their means four times over, and peaks as `to_half` gives them."""
    outputs, inputs = weights.shape
    groups = ceil_div(inputs, THREADS // size)
    results = [
        ((size * inputs, outputs // size), mx.uint16),
        ((size * inputs, 4), mx.uint16),
        ((groups * SIMDS,), mx.uint32),
    ]
    template = [("BUCKET_SIZE", size)]
    return launch(
        "rankBuckets", [weights.words], results, (groups,), template=template, **weights.sizes
    )


def prepare_vals_idxs(halves: mx.array) -> list[mx.array]:
    outputs, inputs = halves.shape
    results = [((inputs, outputs), mx.uint16)] * 2
    groups = (ceil_div(inputs, LANES), ceil_div(outputs, LANES))
    return launch("prepareValsIdxs", [halves], results, groups, outputs=outputs, inputs=inputs)


def sort_abs(values: mx.array, indices: mx.array) -> list[mx.array]:
    inputs, outputs = values.shape
    both, results = [values, indices], [(values.shape, mx.uint16)] * 2
    for shift in SORT_SHIFTS:
        both = launch(
            "sortAbs", both, results, (inputs,), SORT_THREADS, outputs=outputs, shift=shift
        )
    return both


def pre_bucketize(values: mx.array, indices: mx.array, size: int) -> mx.array:
    inputs, outputs = values.shape
    dealt = ((inputs, outputs // size, size), mx.uint16)
    return launch(
        "preBucketize",
        [values, indices],
        [dealt],
        (inputs,),
        LANES,
        outputs=outputs,
        bucket_size=size,
    )[0]


def bucketize(dealt: mx.array) -> mx.array:
    inputs, n, size = dealt.shape
    rows, groups = ((size * inputs, n), mx.uint16), (ceil_div(inputs * n, THREADS),)
    return launch("bucketize", [dealt], [rows], groups, count=inputs * n, bucket_size=size)[0]


def make_stats(rows: mx.array, size: int) -> mx.array:
    """Each row's mean, four times over."""
    count, n = rows.shape
    stats = ((count, 4), mx.uint16)
    return launch("makeStats", [rows], [stats], (count // SIMDS,), n=n, bucket_size=size)[0]


def find_percentile(rows: mx.array) -> mx.array:
    """`[8, 4]`: each slice's magnitudes at `PERCENTS`."""
    count = rows.size // Q8.size
    places = constants(*(percent * (count - 1) // 100 for percent in PERCENTS))
    percentiles = ((Q8.size, len(PERCENTS)), mx.uint16)
    return launch("findPercentile", [rows, places], [percentiles], (Q8.size,), count=count)[0]


def _stored(pairs: int) -> int:
    """Metal has no empty buffers, so a row without outliers gets one unused pair."""
    return max(pairs, 1)


def _row_sizes(n: int, pairs: int) -> dict[str, Any]:
    """One magnitude of a row is never an outlier: it sets the range."""
    return {"n": n, "pairs": _stored(pairs), "used": min(pairs, n - 1)}


def _range_outputs(rows: mx.array, pairs: int) -> list[tuple[Shape, mx.Dtype]]:
    return [((len(rows), 2), mx.uint16), ((len(rows), _stored(pairs)), mx.int32)]


def _q8_outputs(rows: mx.array, pairs: int) -> list[tuple[Shape, mx.Dtype]]:
    stats, outliers = (len(rows), 4), (len(rows), 2 * _stored(pairs))
    return [(rows.shape, mx.uint8), (stats, mx.uint16), (outliers, mx.uint16)]


def row_ranges(rows: mx.array, pairs: int) -> list[mx.array]:
    """Each row's `min, step`, and its outliers' columns."""
    count, n = rows.shape
    outputs = _range_outputs(rows, pairs)
    return launch("rowRanges", [rows], outputs, (count // SIMDS,), **_row_sizes(n, pairs))


def slice_ranges(rows: mx.array, percentiles: mx.array, pairs: int) -> list[mx.array]:
    """As `row_ranges`, from what `find_percentile` gives."""
    count, n = rows.shape
    outputs, groups = _range_outputs(rows, pairs), (ceil_div(count, THREADS),)
    return launch(
        "sliceRanges",
        [rows, percentiles],
        outputs,
        groups,
        inputs=count // Q8.size,
        n=n,
        pairs=_stored(pairs),
        most=pairs,
    )


def extract(
    rows: mx.array, means: mx.array, ranges: mx.array, columns: mx.array, nearest: bool
) -> list[mx.array]:
    """Q8's buckets, stats and outliers."""
    (count, n), pairs = rows.shape, columns.shape[1]
    inputs, outputs = [rows, means, ranges, columns], _q8_outputs(rows, pairs)
    return launch("extract", inputs, outputs, (count // SIMDS,), n=n, pairs=pairs, nearest=nearest)


def quantize_rows(rows: mx.array, means: mx.array, pairs: int) -> list[mx.array]:
    """`row_ranges` and `extract` in one launch."""
    count, n = rows.shape
    outputs = _q8_outputs(rows, pairs)
    return launch("quantizeRows", [rows, means], outputs, (count // SIMDS,), **_row_sizes(n, pairs))
