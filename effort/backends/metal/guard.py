"""Keeps a faulty GPU, driver or kernel from writing a wrong file or giving a wrong answer."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, TypeVar

import numpy as np

from effort import reference
from effort.backends.metal import kernel, selftest
from effort.backends.metal.encoder import MetalEncoder
from effort.backends.metal.multiplier import MetalMultiplier
from effort.errors import BackendError, NonFiniteError
from effort.formats import FP16, Q8, Format, probe_coordinates
from effort.io.arrays import Tensors

if TYPE_CHECKING:
    from effort.backends import Encoder, Multiplier, Warn
    from effort.io.arrays import Allocate

T = TypeVar("T")

CHECKED_COLUMNS = 4
CHECKED_DENSE = 4096
SCAN = 1 << 22  # weights that the search for a non-finite one converts at a time


def describe(error: Exception) -> str:
    """One line. A compiler's report has many, and its first error says the most."""
    lines = [line.strip() for line in str(error).splitlines() if line.strip()]
    first_error = [line for line in lines[1:] if "error" in line][:1]
    return ": ".join(lines[:1] + first_error)[:300] or type(error).__name__


def _require_device() -> None:
    if not kernel.has_device():
        raise BackendError("this machine has no Metal device")


def _give_way(error: Exception, fallback: Callable[[], T] | None, warn: Warn) -> T:
    problem = f"the Metal back end failed: {describe(error)}"
    if fallback is None:
        raise BackendError(f"{problem}; use --backend cpu, and see `effort doctor`") from error
    warn(f"{problem}; carrying on with the CPU back end (see `effort doctor`)")
    return fallback()


def _spread(rng: np.random.Generator, size: int, count: int) -> np.ndarray:
    """The first index, the last, and some between."""
    return np.unique([0, size - 1, *rng.integers(0, size, count - 2)])


def _expected_in_slices(sample: np.ndarray, actual: Tensors, ranges: np.ndarray) -> Tensors:
    """Slice ranges come from the whole matrix, so they and the outliers' columns are taken as
    given. Everything that follows from them is worked out again."""
    ordered = reference.sort_abs(*reference.prepare_vals_idxs(reference.to_half(sample)))
    rows = reference.bucketize(reference.pre_bucketize(*ordered, Q8.size))
    low, step = ranges.astype(np.float16).view(np.uint16).repeat(sample.shape[1], axis=0).T
    residuals, outputs = actual["outliers"][:, ::2], actual["outliers"][:, 1::2]
    columns = np.where(residuals | outputs, outputs.astype(int) // Q8.size % rows.shape[1], -1)
    buckets, outliers = reference.extract(rows, low, step, columns, nearest=False)
    mean = reference.make_stats(rows, reference.Q8_MAGNITUDE)
    stats = np.stack([low, step, mean, mean], axis=1)
    return {"buckets": buckets, "bucket.stats": stats, "outliers": outliers}


def check_columns(weights: np.ndarray, fmt: Format, tensors: Tensors, columns: np.ndarray) -> None:
    """Compare the probes, and every bucket row of some input columns, with the reference."""
    rows = (np.arange(fmt.size)[:, None] * weights.shape[1] + columns).ravel()
    by_row = [name for name in tensors if name not in ("probes", "sliceStats")]
    actual = {name: tensors[name][rows] for name in by_row}
    if "sliceStats" in tensors:
        expected = _expected_in_slices(weights[:, columns], actual, tensors["sliceStats"])
    else:
        expected = reference.encode(weights[:, columns], fmt)
    actual["probes"] = tensors["probes"]
    expected["probes"] = reference.to_half(weights[probe_coordinates(*weights.shape)])
    selftest.expect_same(actual, expected)


class GuardedEncoder:
    """Metal until its first failure. From then on the fallback, which redoes the failed job."""

    def __init__(self, pipeline: str, fallback: Callable[[], Encoder] | None, warn: Warn) -> None:
        self._metal = MetalEncoder(pipeline)
        self._current: Encoder = self._metal
        self._fallback = fallback
        self._warn = warn
        self._tested: set[Format] = set()
        self._rng = np.random.default_rng(0)

    @property
    def name(self) -> str:
        return self._current.name

    def self_test(self, fmt: Format) -> None:
        if self._current is self._metal and fmt not in self._tested:
            try:
                _require_device()
                selftest.check_encoder(self._metal, fmt)
            except Exception as error:
                self._current = _give_way(error, self._fallback, self._warn)
            self._tested.add(fmt)

    def encode(self, weights: np.ndarray, fmt: Format, allocate: Allocate = np.empty) -> Tensors:
        fmt.check_shape(*weights.shape)
        self.self_test(fmt)

        def check(tensors: Tensors) -> None:
            columns = _spread(self._rng, weights.shape[1], CHECKED_COLUMNS)
            check_columns(weights, fmt, tensors, columns)

        return self._run(weights, lambda encoder: encoder.encode(weights, fmt, allocate), check)

    def to_half(self, weights: np.ndarray, allocate: Allocate = np.empty) -> np.ndarray:
        def check(halves: np.ndarray) -> None:
            if weights.size:
                at = _spread(self._rng, weights.size, CHECKED_DENSE)
                expected = reference.to_half(weights.flat[at])
                selftest.expect_same({"dense": halves.flat[at]}, {"dense": expected})

        return self._run(weights, lambda encoder: encoder.to_half(weights, allocate), check)

    def _run(
        self, weights: np.ndarray, job: Callable[[Encoder], T], check: Callable[[T], None]
    ) -> T:
        if self._current is self._metal:
            failure: Exception
            try:
                result = job(self._metal)
                check(result)
                return result
            except NonFiniteError:
                flat = weights.reshape(-1)
                for start in range(0, flat.size, SCAN):
                    reference.to_half(flat[start : start + SCAN])  # raises it again if it is true
                failure = BackendError("it took finite weights for infinite")
            except Exception as error:
                failure = error
            self._current = _give_way(failure, self._fallback, self._warn)
        return job(self._current)


def guarded_encoder(pipeline: str, fallback: Callable[[], Encoder] | None, warn: Warn) -> Encoder:
    """A self-tested Metal encoder. With no `fallback`, a failure raises BackendError.

    The default formats are tested now, so that `name` is right from the start; any other is tested
    before its first matrix.
    """
    encoder = GuardedEncoder(pipeline, fallback, warn)
    encoder.self_test(FP16())
    encoder.self_test(Q8())
    return encoder


def guarded_multiplier(fallback: Callable[[], Multiplier] | None, warn: Warn) -> Multiplier:
    """A self-tested Metal multiplier, as `guarded_encoder`."""
    multiplier = MetalMultiplier()
    try:
        _require_device()
        selftest.check_multiplier(multiplier)
    except Exception as error:
        return _give_way(error, fallback, warn)
    return multiplier
