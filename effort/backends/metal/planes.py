"""Encoding Planes on Metal, in two launches. `rotated.py` has the matmul."""

from functools import cache

import mlx.core as mx
import numpy as np

from effort import reference
from effort.backends.metal.compare import expect_same, spread
from effort.backends.metal.kernel import LANES, SIMDS, ceil_div, launch
from effort.backends.metal.stages import Weights
from effort.formats import Planes, planes
from effort.io.arrays import Tensors

BUCKET = Planes.size
BUCKET_BYTES = BUCKET // 4  # of one row
CHECKED_BUCKETS = 3


@cache
def _reciprocals() -> mx.array:
    return mx.array(planes.RECIPROCALS)


def find_gains(weights: Weights) -> list[mx.array]:
    """Each output's gain byte, and its largest magnitude."""
    outputs = weights.shape[0]
    results = [((outputs,), mx.uint8), ((outputs,), mx.uint32)]
    groups = (ceil_div(outputs, SIMDS),)
    return launch("findGains", [weights.words], results, groups, **weights.sizes)


def encode_planes(weights: Weights, gains: mx.array, ranks: int) -> list[mx.array]:
    """The planes, as words, and the scales."""
    outputs, inputs = weights.shape
    n = ceil_div(outputs, BUCKET)
    return launch(
        "encodePlanes",
        [weights.words, gains, _reciprocals()],
        [((ranks * inputs, n * BUCKET_BYTES // 4), mx.uint32), ((inputs, n), mx.uint8)],
        (ceil_div(inputs, LANES), ceil_div(n, SIMDS)),
        ranks=ranks,
        **weights.sizes,
    )


def graph(weights: Weights, fmt: Planes, pipeline: str) -> dict[str, mx.array]:
    """The launches that encode a matrix. With no sort, the two pipelines are the same."""
    gains, peaks = find_gains(weights)
    rows, scales = encode_planes(weights, gains, fmt.ranks)
    return {"planes": rows, "scales": scales, "gains": gains, "peaks": peaks}


def on_host(bits: Tensors, fmt: Planes) -> Tensors:
    return {"norms": planes.norms_of(bits["scales"])}


def spot_check(
    weights: np.ndarray, fmt: Planes, tensors: Tensors, rng: np.random.Generator
) -> None:
    """Check a few buckets of every column, since a gain comes from a whole output."""
    for bucket in spread(rng, ceil_div(len(weights), BUCKET), CHECKED_BUCKETS):
        expected = reference.encode(weights[bucket * BUCKET :][:BUCKET], fmt)
        for part, items in (("gains", BUCKET), ("scales", 1), ("planes", BUCKET_BYTES)):
            actual = tensors[part][..., bucket * items : (bucket + 1) * items]
            expect_same({part: actual}, {part: expected[part]})
