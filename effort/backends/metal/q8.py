"""Encoding Q8 on Metal: FP16's ranked buckets, then ranges, codes and outliers."""

import mlx.core as mx
import numpy as np

from effort import reference
from effort.backends.metal import fp16, stages
from effort.backends.metal.compare import expect_same
from effort.formats import Q8
from effort.io.arrays import Tensors


def graph(weights: stages.Weights, fmt: Q8, pipeline: str) -> dict[str, mx.array]:
    arrays = fp16.graph(weights, fmt, pipeline)
    quantized = _quantize(arrays["buckets"], arrays["bucket.stats"], fmt, pipeline)
    return arrays | dict(zip(("buckets", "bucket.stats", "outliers"), quantized, strict=True))


def _quantize(rows: mx.array, means: mx.array, fmt: Q8, pipeline: str) -> list[mx.array]:
    pairs = fmt.outlier_count(rows.shape[1] * fmt.size)
    if fmt.ranges == "slice":
        ranges, columns = stages.slice_ranges(rows, stages.find_percentile(rows), pairs)
    elif pipeline == "fused":
        return stages.quantize_rows(rows, means, pairs)
    else:
        ranges, columns = stages.row_ranges(rows, pairs)
    return stages.extract(rows, means, ranges, columns, nearest=fmt.ranges == "row")


def on_host(bits: Tensors, fmt: Q8) -> Tensors:
    # The cut drops the unused pair that stands in for no outliers.
    pairs = fmt.outlier_count(bits["buckets"].shape[1] * fmt.size)
    firsts = bits["bucket.stats"].reshape(fmt.size, -1)[:, :2]
    return {
        "outliers": bits["outliers"][:, : 2 * pairs],
        "sliceStats": firsts.view(np.float16).astype(np.float32),
    }


def spot_check(weights: np.ndarray, fmt: Q8, tensors: Tensors, rng: np.random.Generator) -> None:
    """Check a sample. Slice ranges and their outliers' columns are taken as given."""
    if fmt.ranges == "row":
        return fp16.spot_check(weights, fmt, tensors, rng)
    sample, actual = fp16.sample_columns(weights, fmt, tensors, rng)
    rows = reference.ordered.rank_buckets(reference.to_half(sample), fmt.size)
    ranges = tensors["sliceStats"].astype(np.float16).view(np.uint16)
    low, step = ranges.repeat(sample.shape[1], axis=0).T
    residuals, outputs = actual["outliers"][:, ::2], actual["outliers"][:, 1::2]
    columns = np.where(residuals | outputs, outputs.astype(int) // fmt.size % rows.shape[1], -1)
    buckets, outliers = reference.q8.extract(rows, low, step, columns, nearest=False)
    mean = reference.ordered.make_stats(rows, reference.q8.Q8_MAGNITUDE)
    stats = np.stack([low, step, mean, mean], axis=1)
    expect_same(actual, {"buckets": buckets, "bucket.stats": stats, "outliers": outliers})
