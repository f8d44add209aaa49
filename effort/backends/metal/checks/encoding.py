"""The encoders' kernels."""

from collections.abc import Callable
from functools import partial

import mlx.core as mx
import numpy as np

from effort import reference
from effort.backends.metal import planes, stages
from effort.backends.metal.compare import expect
from effort.backends.metal.encoder import upload
from effort.formats import FP16, Q8, Planes


class EncoderChecks:
    def __init__(self, weights: np.ndarray, pairs: int = 3) -> None:
        self.weights = weights
        self.pairs = pairs
        self.halves = reference.to_half(weights)
        self.prepared = reference.ordered.prepare_vals_idxs(self.halves)
        self.sorted = reference.ordered.sort_abs(*self.prepared)
        sizes = [size for size in (Q8.size, FP16.size) if len(weights) % size == 0]
        self.dealt = {size: reference.ordered.pre_bucketize(*self.sorted, size) for size in sizes}
        self.rows = {size: reference.ordered.bucketize(dealt) for size, dealt in self.dealt.items()}
        self.q8 = self.rows[Q8.size]

    def checks(self) -> dict[str, Callable[[], None]]:
        return {
            "toHalf": self._to_half,
            "getProbes": self._get_probes,
            "rankBuckets": self._rank_buckets,
            "quantizeRows": self._quantize_rows,
            "prepareValsIdxs": self._prepare_vals_idxs,
            "sortAbs": self._sort_abs,
            "preBucketize": self._pre_bucketize,
            "bucketize": self._bucketize,
            "makeStats": self._make_stats,
            "findPercentile": self._find_percentile,
            "rowRanges": partial(self._ranges, "row"),
            "sliceRanges": partial(self._ranges, "slice"),
            "extract": self._extract,
            "findGains": self._find_gains,
            "encodePlanes": self._encode_planes,
        }

    def _means(self, size: int) -> np.ndarray:
        mask = reference.q8.Q8_MAGNITUDE if size == Q8.size else reference.halves.MAGNITUDE
        return reference.ordered.make_stats(self.rows[size], mask)[:, None].repeat(4, axis=1)

    def _percentiles(self) -> np.ndarray:
        return np.stack([reference.q8.find_percentile(self.q8, p) for p in stages.PERCENTS], axis=1)

    def _expected_ranges(self, scheme: str) -> dict[str, np.ndarray]:
        find = reference.q8.row_ranges if scheme == "row" else reference.q8.slice_ranges
        low, step, columns = find(self.q8, self.pairs)
        return {"ranges": np.stack([low, step], axis=1), "columns": columns.astype(np.int32)}

    def _expect_q8(self, actual: list[mx.array], scheme: str) -> None:
        q8 = reference.q8.quantize(self.q8, Q8(scheme, self.pairs))
        expect(actual, buckets=q8["buckets"], stats=q8["bucket.stats"], outliers=q8["outliers"])

    def _peak(self) -> np.ndarray:
        return np.abs(self.halves).view(np.uint16).max(axis=(0, 1), keepdims=True).astype(np.uint32)

    def _to_half(self) -> None:
        halves, peaks = stages.to_half(upload(self.weights))
        expect([halves, peaks.max().reshape(1, 1)], halves=self.halves, peak=self._peak())

    def _get_probes(self) -> None:
        expect(
            [stages.get_probes(upload(self.weights))],
            probes=reference.ordered.get_probes(self.halves),
        )

    def _rank_buckets(self) -> None:
        for size, expected in self.rows.items():
            rows, means, peaks = stages.rank_buckets(upload(self.weights), size)
            peak = peaks.max().reshape(1, 1)
            expect([rows, means, peak], rows=expected, means=self._means(size), peak=self._peak())

    def _quantize_rows(self) -> None:
        rows, means = mx.array(self.q8), mx.array(self._means(Q8.size))
        self._expect_q8(stages.quantize_rows(rows, means, self.pairs), "row")

    def _prepare_vals_idxs(self) -> None:
        actual = stages.prepare_vals_idxs(mx.array(self.halves.view(np.uint16)))
        expect(actual, values=self.prepared[0], indices=self.prepared[1])

    def _sort_abs(self) -> None:
        actual = stages.sort_abs(*map(mx.array, self.prepared))
        expect(actual, values=self.sorted[0], indices=self.sorted[1])

    def _pre_bucketize(self) -> None:
        values, indices = map(mx.array, self.sorted)
        for size, dealt in self.dealt.items():
            expect([stages.pre_bucketize(values, indices, size)], dealt=dealt)

    def _bucketize(self) -> None:
        for size, dealt in self.dealt.items():
            expect([stages.bucketize(mx.array(dealt))], rows=self.rows[size])

    def _make_stats(self) -> None:
        for size, rows in self.rows.items():
            expect([stages.make_stats(mx.array(rows), size)], means=self._means(size))

    def _find_percentile(self) -> None:
        expect([stages.find_percentile(mx.array(self.q8))], percentiles=self._percentiles())

    def _ranges(self, scheme: str) -> None:
        rows = mx.array(self.q8)
        if scheme == "row":
            actual = stages.row_ranges(rows, self.pairs)
        else:
            actual = stages.slice_ranges(rows, mx.array(self._percentiles()), self.pairs)
        expect(actual, **self._expected_ranges(scheme))

    def _extract(self) -> None:
        for scheme in ("row", "slice"):
            inputs = self.q8, self._means(Q8.size), *self._expected_ranges(scheme).values()
            rows, means, ranges, columns = map(mx.array, inputs)
            self._expect_q8(stages.extract(rows, means, ranges, columns, scheme == "row"), scheme)

    def _find_gains(self) -> None:
        gains = reference.encode(self.weights, Planes())["gains"]
        peaks = np.abs(self.halves).view(np.uint16).max(axis=1).astype(np.uint32)
        expect(planes.find_gains(upload(self.weights)), gains=gains, peaks=peaks)

    def _encode_planes(self) -> None:
        tensors = reference.encode(self.weights, Planes())
        gains = mx.array(tensors["gains"])
        actual = planes.encode_planes(upload(self.weights), gains, Planes.all_ranks)
        words = np.ascontiguousarray(tensors["planes"]).view(np.uint32)
        expect(actual, planes=words, scales=tensors["scales"])
