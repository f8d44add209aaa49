"""Compares the kernels with the reference on this machine's GPU. A difference is a BackendError."""

from __future__ import annotations

import mmap
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property, partial

import mlx.core as mx
import numpy as np

from effort import reference
from effort.backends import Encoder, Multiplier
from effort.backends.metal import stages
from effort.backends.metal.encoder import upload
from effort.backends.metal.multiplier import MetalMultiplier, sum_parts
from effort.errors import BackendError
from effort.formats import FP16, Q8, Format, Matrix, selection
from effort.io.arrays import BF16, cut_to_bf16

TOLERANCE = 1e-4  # of a product's norm


def sample(shape: tuple[int, int] = (592, 37), dtype: type = np.float32) -> np.ndarray:
    """Weights of every exponent, with ties, both zeros and subnormals, in partial tiles."""
    rng = np.random.default_rng(0)
    weights = rng.normal(0, 0.02, shape)
    weights[:, 1::4] *= 2.0 ** rng.integers(-22, 19, weights[:, 1::4].shape)
    weights[:, 2::4] = weights[:, 2::4].round(2)
    weights[:, 3::4] *= 2.0**-14
    return weights.astype(np.float32).astype(dtype)


def expect_same(actual: Mapping[str, np.ndarray], expected: Mapping[str, np.ndarray]) -> None:
    for name, want in expected.items():
        got = actual[name]
        if (got.shape, got.itemsize) != (want.shape, want.itemsize):
            raise BackendError(f"{name} is {got.dtype}{list(got.shape)}, not {list(want.shape)}")
        got, want = (array.view(f"u{array.itemsize}") for array in (got, want))
        if not np.array_equal(got, want):
            at = tuple(np.argwhere(got != want)[0].tolist())
            raise BackendError(f"{name}{list(at)} is {got[at]:#x}, and should be {want[at]:#x}")


def _expect(actual: Sequence[mx.array], **expected: np.ndarray) -> None:
    mx.eval(actual)
    expect_same(dict(zip(expected, map(np.asarray, actual), strict=True)), expected)


def _expect_close(actual: mx.array, expected: np.ndarray) -> None:
    mx.eval(actual)
    errors = np.linalg.norm(np.asarray(actual) - expected, axis=1)
    if not (errors <= TOLERANCE * np.linalg.norm(expected, axis=1)).all():
        raise BackendError(f"a product is off by {errors.max():.3g}")


def check_encoder(encoder: Encoder, fmt: Format) -> None:
    """Whole conversions from each source type, the last read in place from whole pages."""
    pages = np.frombuffer(mmap.mmap(-1, 512 * 32 * 2), BF16).reshape(512, 32)
    pages[:] = cut_to_bf16(sample(pages.shape))
    for weights in (sample(), sample(dtype=np.float16), pages):
        expect_same(encoder.encode(weights, fmt), reference.encode(weights, fmt))
        expect_same({"dense": encoder.to_half(weights)}, {"dense": reference.to_half(weights)})


class Products:
    """Two experts in one format, and vectors for them."""

    def __init__(self, fmt: Format, shape: tuple[int, int] = (1072, 67), vectors: int = 3) -> None:
        rng = np.random.default_rng(1)
        weights = rng.standard_t(3, (2, *shape)).astype(np.float32) / 50
        self.matrices = [Matrix.whole(reference.encode(each, fmt)) for each in weights]
        self.x = rng.standard_t(3, (vectors, shape[1])).astype(np.float32)
        self.experts = np.arange(1, vectors + 1, dtype=np.uint32) % 2

    def masks(self, vector: int, effort: float) -> np.ndarray:
        """What markRows should give for one vector and the first expert."""
        ranks, inputs = np.divmod(
            reference.select_rows(self.matrices[0], self.x[vector], effort), self.x.shape[1]
        )
        return np.bincount(inputs, 1 << ranks, self.x.shape[1]).astype(np.uint16)

    def check(self, y: mx.array, rows_read: mx.array, experts: np.ndarray, effort: float) -> None:
        cases = [(self.matrices[e], x, effort) for e, x in zip(experts, self.x, strict=True)]
        counts = [len(reference.select_rows(*case)) for case in cases]
        _expect([rows_read], rows_read=np.array(counts, np.int32))
        _expect_close(y, np.stack([reference.bucket_mul(*case) for case in cases]))


def check_multiplier(multiplier: Multiplier) -> None:
    for fmt in (FP16(), Q8()):
        case = Products(fmt)
        product = multiplier.place(case.matrices)
        x, experts = mx.array(case.x), mx.array(case.experts)
        case.check(*product(x, experts, 0.4), case.experts, 0.4)
        case.check(*product(x, None, 0.4), 0 * case.experts, 0.4)
        case.check(*product(x, None, 1.0), 0 * case.experts, 1.0)
        prompt = Products(fmt, (144, 21), vectors=30)
        product = multiplier.place(prompt.matrices)
        for effort in (0.6, 1.0):
            prompt.check(*product(mx.array(prompt.x), None, effort), 0 * prompt.experts, effort)


class Stages:
    """Each kernel on its own: it gets the reference's inputs, and must give its outputs."""

    def __init__(self, weights: np.ndarray, pairs: int = 3) -> None:
        self.weights = weights
        self.pairs = pairs
        self.halves = reference.to_half(weights)
        self.prepared = reference.prepare_vals_idxs(self.halves)
        self.sorted = reference.sort_abs(*self.prepared)
        sizes = [size for size in (Q8.size, FP16.size) if len(weights) % size == 0]
        self.dealt = {size: reference.pre_bucketize(*self.sorted, size) for size in sizes}
        self.rows = {size: reference.bucketize(dealt) for size, dealt in self.dealt.items()}
        self.q8 = self.rows[Q8.size]

    def checks(self) -> dict[str, Callable[[], None]]:
        """A check for each file in `kernels/`."""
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
            "scoreRows": self._score_rows,
            "bucketMul": self._bucket_mul,
            "sumParts": self._sum_parts,
            "markRows": self._mark_rows,
            "batchMul": self._batch_mul,
        }

    def _means(self, size: int) -> np.ndarray:
        mask = reference.Q8_MAGNITUDE if size == Q8.size else reference.MAGNITUDE
        return reference.make_stats(self.rows[size], mask)[:, None].repeat(4, axis=1)

    def _percentiles(self) -> np.ndarray:
        return np.stack([reference.find_percentile(self.q8, p) for p in stages.PERCENTS], axis=1)

    def _expected_ranges(self, scheme: str) -> dict[str, np.ndarray]:
        find = reference.row_ranges if scheme == "row" else reference.slice_ranges
        low, step, columns = find(self.q8, self.pairs)
        return {"ranges": np.stack([low, step], axis=1), "columns": columns.astype(np.int32)}

    def _expect_q8(self, actual: list[mx.array], scheme: str) -> None:
        q8 = reference.quantize(self.q8, Q8(scheme, self.pairs))
        _expect(actual, buckets=q8["buckets"], stats=q8["bucket.stats"], outliers=q8["outliers"])

    def _peak(self) -> np.ndarray:
        return np.abs(self.halves).view(np.uint16).max(axis=(0, 1), keepdims=True).astype(np.uint32)

    def _to_half(self) -> None:
        halves, peaks = stages.to_half(upload(self.weights))
        _expect([halves, peaks.max().reshape(1, 1)], halves=self.halves, peak=self._peak())

    def _get_probes(self) -> None:
        _expect([stages.get_probes(upload(self.weights))], probes=reference.get_probes(self.halves))

    def _rank_buckets(self) -> None:
        for size, expected in self.rows.items():
            rows, means, peaks = stages.rank_buckets(upload(self.weights), size)
            peak = peaks.max().reshape(1, 1)
            _expect([rows, means, peak], rows=expected, means=self._means(size), peak=self._peak())

    def _quantize_rows(self) -> None:
        rows, means = mx.array(self.q8), mx.array(self._means(Q8.size))
        self._expect_q8(stages.quantize_rows(rows, means, self.pairs), "row")

    def _prepare_vals_idxs(self) -> None:
        actual = stages.prepare_vals_idxs(mx.array(self.halves.view(np.uint16)))
        _expect(actual, values=self.prepared[0], indices=self.prepared[1])

    def _sort_abs(self) -> None:
        actual = stages.sort_abs(*map(mx.array, self.prepared))
        _expect(actual, values=self.sorted[0], indices=self.sorted[1])

    def _pre_bucketize(self) -> None:
        values, indices = map(mx.array, self.sorted)
        for size, dealt in self.dealt.items():
            _expect([stages.pre_bucketize(values, indices, size)], dealt=dealt)

    def _bucketize(self) -> None:
        for size, dealt in self.dealt.items():
            _expect([stages.bucketize(mx.array(dealt))], rows=self.rows[size])

    def _make_stats(self) -> None:
        for size, rows in self.rows.items():
            _expect([stages.make_stats(mx.array(rows), size)], means=self._means(size))

    def _find_percentile(self) -> None:
        _expect([stages.find_percentile(mx.array(self.q8))], percentiles=self._percentiles())

    def _ranges(self, scheme: str) -> None:
        rows = mx.array(self.q8)
        if scheme == "row":
            actual = stages.row_ranges(rows, self.pairs)
        else:
            actual = stages.slice_ranges(rows, mx.array(self._percentiles()), self.pairs)
        _expect(actual, **self._expected_ranges(scheme))

    def _extract(self) -> None:
        for scheme in ("row", "slice"):
            inputs = self.q8, self._means(Q8.size), *self._expected_ranges(scheme).values()
            rows, means, ranges, columns = map(mx.array, inputs)
            self._expect_q8(stages.extract(rows, means, ranges, columns, scheme == "row"), scheme)

    @cached_property
    def _products(self) -> list[tuple[Products, np.ndarray]]:
        """Cases for the multiplier's kernels, each with the tables that scoreRows should give."""
        cases = []
        for size in self.rows:
            case = Products(Q8() if size == Q8.size else FP16(), self.weights.shape)
            means = np.stack([case.matrices[e].tensors["bucket.stats"][:, 3] for e in case.experts])
            scores = np.abs(means.astype(np.float32) * np.tile(case.x, size))
            bins = (scores.view(np.int32) >> selection.BIN_SHIFT) - selection.FIRST_BIN
            counts = [np.bincount(each.clip(0), minlength=selection.BINS) for each in bins]
            cases.append((case, np.cumsum(np.stack(counts)[:, ::-1], 1, np.uint32)[:, ::-1].copy()))
        return cases

    def _score_rows(self) -> None:
        for case, reached in self._products:
            product = MetalMultiplier().place(case.matrices)
            shares = product.score_rows(mx.array(case.x), mx.array(case.experts))
            _expect([shares.sum(axis=1)], reached=reached)

    def _bucket_mul(self) -> None:
        for case, reached in self._products:
            product = MetalMultiplier().place(case.matrices)
            x, experts, tables = map(mx.array, (case.x, case.experts, reached[:, None]))
            wanted = selection.rows_wanted(0.6, product.size * product.inputs)
            parts, counts = product.bucket_mul(x, experts, tables, wanted)
            case.check(parts.sum(axis=1), counts.sum(axis=1), case.experts, 0.6)

    def _sum_parts(self) -> None:
        parts = np.random.default_rng(2).integers(0, 99, (2, *self.weights.shape[::-1]), np.int32)
        y, rows_read = sum_parts(mx.array(parts.astype(np.float32)), mx.array(parts[..., 0].copy()))
        sums = parts.sum(axis=1, dtype=np.int32)
        _expect([y, rows_read], y=sums.astype(np.float32), rows_read=sums[:, 0])

    def _mark_rows(self) -> None:
        for case, reached in self._products:
            product = MetalMultiplier().place(case.matrices)
            wanted = selection.rows_wanted(0.6, product.size * product.inputs)
            # The second vector is the one that the tables score with the first expert.
            actual = product.mark_rows(mx.array(case.x[1:2]), mx.array(reached[1:2, None]), wanted)
            masks = case.masks(1, 0.6)[None]
            _expect(actual, masks=masks, rows_read=np.bitwise_count(masks).sum(1, np.int32))

    def _batch_mul(self) -> None:
        for case, _ in self._products:
            masks = mx.array(np.stack([case.masks(vector, 0.6) for vector in range(len(case.x))]))
            y = MetalMultiplier().place(case.matrices).batch_mul(mx.array(case.x), masks, False)
            _expect_close(
                y, np.stack([reference.bucket_mul(case.matrices[0], x, 0.6) for x in case.x])
            )
