"""The CPU encoder: hands strips of columns to the kernels, one thread a core."""

from __future__ import annotations

import functools
import threading
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, Any

import numpy as np

from effort.errors import NonFiniteError
from effort.formats import Q8, Format, probe_coordinates
from effort.io.arrays import F16, INFINITY, U16, Tensors, is_bf16

if TYPE_CHECKING:
    from effort.io.arrays import Allocate

# Wider strips read memory in longer runs; narrower ones keep their scratch in the cache.
STRIP_COLUMNS = 256


def as_source(weights: np.ndarray) -> np.ndarray:
    """numba has no 16-bit floats: bf16 goes in as uint16, and fp16 as int16."""
    weights = np.require(weights, requirements="C")
    if is_bf16(weights):
        return weights.view(np.uint16)
    return (
        weights.view(np.int16) if weights.dtype == F16 else weights.astype(np.float32, copy=False)
    )


class CpuEncoder:
    """numba is imported on first use, so a dry run or a finished conversion never waits for it."""

    name = "cpu"

    def __init__(self) -> None:
        self._local = threading.local()

    @functools.cached_property
    def _threads(self) -> int:
        import numba

        return numba.config.NUMBA_NUM_THREADS

    @functools.cached_property
    def _pool(self) -> ThreadPoolExecutor:
        return ThreadPoolExecutor(self._threads)

    def to_half(self, weights: np.ndarray, allocate: Allocate = np.empty) -> np.ndarray:
        from effort.backends.cpu import bucketize

        source = as_source(weights).reshape(-1)
        if len(source) < bucketize.LANES:
            source = np.pad(source, (0, bucketize.LANES))
        out = allocate(source.shape, U16)
        if bucketize.to_half(source, out) >= INFINITY:
            raise NonFiniteError
        return out[: weights.size].view(F16).reshape(weights.shape)

    def encode(self, weights: np.ndarray, fmt: Format, allocate: Allocate = np.empty) -> Tensors:
        from effort.backends.cpu import bucketize

        fmt.check_shape(*weights.shape)
        out = {name: allocate(s.shape, s.dtype) for name, s in fmt.specs(*weights.shape).items()}
        source, stats = as_source(weights), out["bucket.stats"].view(U16)
        if not isinstance(fmt, Q8):
            self._run(bucketize.fp16_strip, source, out["buckets"].view(U16), stats)
        elif fmt.ranges == "row":
            self._run(bucketize.q8_strip, source, out["buckets"], stats, out["outliers"])
        else:
            from effort.backends.cpu import slices

            rows = np.empty(out["buckets"].shape, U16)
            self._run(bucketize.unquantized_q8_strip, source, rows, stats)
            slices.quantize(rows, out)
        out["probes"][:] = self.to_half(weights[probe_coordinates(*weights.shape)])
        return out

    def _run(self, kernel: Any, source: np.ndarray, *outputs: np.ndarray) -> None:
        """`outputs` are tensors with a row for each bucket row, the buckets first."""
        from effort.backends.cpu.bucketize import LANES, LEAST_BUCKETS, SCRATCH_PADDING

        inputs, n = source.shape[1], outputs[0].shape[1]
        size = len(source) // n
        if inputs < LANES or n < LEAST_BUCKETS:
            # Too small for one vector: work in padded arrays and cut the result out.
            wide = max(inputs, LANES)
            widths = [max(n, LEAST_BUCKETS), *(o.shape[1] for o in outputs[1:])]
            padded = [
                np.empty((size * wide, width), o.dtype)
                for o, width in zip(outputs, widths, strict=True)
            ]
            source = np.pad(source, ((0, 0), (0, wide - inputs)))
        else:
            padded = []

        width = min(STRIP_COLUMNS, -(-inputs // (self._threads * LANES)) * LANES)
        firsts = iter(range(0, inputs, width))

        def work() -> int:
            """Threads take strips as they come, since reading and writing share the cores."""
            scratch = self._scratch(width * size * (n + SCRATCH_PADDING) + 16 * LANES)
            largest = 0
            for first in firsts:
                groups = -(-min(width, inputs - first) // LANES)
                largest = max(largest, kernel(source, first, groups, scratch, *(padded or outputs)))
            return largest

        others = [self._pool.submit(work) for _ in range(self._threads - 1)]
        if max([work(), *(other.result() for other in others)]) >= INFINITY:
            raise NonFiniteError
        for output, whole in zip(outputs, padded, strict=False):
            rows = np.arange(size)[:, None] * source.shape[1] + np.arange(inputs)
            output[:] = whole[rows.ravel(), : output.shape[1]]

    def _scratch(self, count: int) -> np.ndarray:
        """The calling thread's own, aligned to a cache line."""
        if len(getattr(self._local, "scratch", ())) < count:
            memory = np.zeros(count + 32, U16)
            self._local.scratch = memory[-memory.ctypes.data % 64 // 2 :]
        return self._local.scratch
