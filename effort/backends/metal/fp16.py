"""Encoding FP16 on Metal: the ranked buckets as they are."""

import mlx.core as mx
import numpy as np

from effort import reference
from effort.backends.metal import stages
from effort.backends.metal.compare import expect_same, spread
from effort.formats import Format, probe_coordinates
from effort.io.arrays import Tensors

CHECKED_COLUMNS = 4


def graph(weights: stages.Weights, fmt: Format, pipeline: str) -> dict[str, mx.array]:
    if pipeline == "fused":
        rows, means, peaks = stages.rank_buckets(weights, fmt.size)
    else:
        halves, peaks = stages.to_half(weights)
        values, indices = stages.sort_abs(*stages.prepare_vals_idxs(halves))
        rows = stages.bucketize(stages.pre_bucketize(values, indices, fmt.size))
        means = stages.make_stats(rows, fmt.size)
    probes = stages.get_probes(weights)
    return {"buckets": rows, "bucket.stats": means, "probes": probes, "peaks": peaks}


def sample_columns(
    weights: np.ndarray, fmt: Format, tensors: Tensors, rng: np.random.Generator
) -> tuple[np.ndarray, Tensors]:
    """Check the probes. Give some input columns of the weights, and their bucket rows."""
    probes = reference.to_half(weights[probe_coordinates(*weights.shape)])
    expect_same(tensors, {"probes": probes})
    columns = spread(rng, weights.shape[1], CHECKED_COLUMNS)
    rows = (np.arange(fmt.size)[:, None] * weights.shape[1] + columns).ravel()
    return weights[:, columns], {part: tensors[part][rows] for part in fmt.row_parts}


def spot_check(
    weights: np.ndarray, fmt: Format, tensors: Tensors, rng: np.random.Generator
) -> None:
    sample, actual = sample_columns(weights, fmt, tensors, rng)
    expected = reference.encode(sample, fmt)
    expect_same(actual, {part: expected[part] for part in actual})
