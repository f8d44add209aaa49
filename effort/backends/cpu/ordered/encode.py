"""Encoding FP16 and Q8: strips of columns, handed to the threads."""

import numpy as np

from effort.backends.cpu import dense
from effort.backends.cpu.ordered import bucketize, slices
from effort.backends.cpu.ordered.bucketize import LANES, LEAST_BUCKETS, SCRATCH_PADDING
from effort.backends.cpu.workspace import Workspace
from effort.errors import NonFiniteError
from effort.formats import Ordered, probe_coordinates
from effort.io.arrays import INFINITY, U16, Tensors

# Wider strips read memory in longer runs; narrower ones keep their scratch in the cache.
STRIP_COLUMNS = 256


def encode(work: Workspace, source: np.ndarray, fmt: Ordered, out: Tensors) -> None:
    stats = out["bucket.stats"].view(U16)
    if "sliceStats" in out:
        rows = np.empty(out["buckets"].shape, U16)
        _rank(work, source, rows, stats)
        slices.quantize(rows, out)
    elif "outliers" in out:
        _rank(work, source, out["buckets"], stats, out["outliers"])
    else:
        _rank(work, source, out["buckets"].view(U16), stats)
    out["probes"][:] = dense.to_half(source[probe_coordinates(*source.shape)], np.empty)


def _rank(work: Workspace, source: np.ndarray, *outputs: np.ndarray) -> None:
    """`outputs` have a row for each bucket row: the buckets, the stats, and any outliers."""
    inputs, n = source.shape[1], outputs[0].shape[1]
    size, wide = len(source) // n, max(inputs, LANES)
    padded = []
    if inputs < LANES or n < LEAST_BUCKETS:
        # Too small for one vector: work in padded arrays and cut the result out.
        widths = [max(n, LEAST_BUCKETS), *(o.shape[1] for o in outputs[1:])]
        padded = [np.empty((size * wide, w), o.dtype) for o, w in zip(outputs, widths, strict=True)]
        source = np.pad(source, ((0, 0), (0, wide - inputs)))
    buckets, stats, *rest = padded or outputs
    outliers = rest[0] if rest else np.empty((0, 0), U16)

    width = min(STRIP_COLUMNS, -(-wide // (work.threads * LANES)) * LANES)
    peaks = np.empty(-(-wide // width), U16)
    length = (width * size * (n + SCRATCH_PADDING) // 32 + LANES) * 32  # whole cache lines
    scratch = work.scratch("strips", work.threads * length, U16)
    tensors = buckets, stats, outliers, outliers.shape[1] // 2
    job = bucketize.strip(source, wide, n, width, scratch, length, *tensors, peaks, size=size)
    work.run([(job, len(peaks))])
    if peaks.max() >= INFINITY:
        raise NonFiniteError
    for output, whole in zip(outputs, padded, strict=False):
        rows = np.arange(size)[:, None] * wide + np.arange(inputs)
        output[:] = whole[rows.ravel(), : output.shape[1]]
