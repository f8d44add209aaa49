"""`bucket_mul` on the CPU, for NumPy arrays and behind the `Multiplier` seam."""

from __future__ import annotations

import threading
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numba
import numpy as np

from effort.backends import one_by_one
from effort.backends.cpu import decoder, multiply
from effort.formats import Matrix, selection
from effort.io.arrays import U8, U16

if TYPE_CHECKING:
    import mlx.core as mx

    from effort.backends import Product

DENSE_BATCH = 16  # from this many vectors on, decoding once and calling BLAS is the faster way
_TABLE_ROWS = 4096
# numba's portable threading layer aborts the process if two threads enter it at once.
_one_at_a_time = threading.Lock()


class Resident:
    """A matrix as the kernels take it, sharing the memory of its tensors."""

    def __init__(self, matrix: Matrix) -> None:
        self._matrix, self._outputs = matrix, matrix.outputs
        self._rows = matrix.format.size * matrix.inputs
        outliers = matrix.tensors.get("outliers", np.empty((0, 0), U16))
        arrays = matrix.tensors["buckets"], matrix.tensors["bucket.stats"], outliers
        self._arrays = [
            np.require(array, requirements=["C", "W"]).view(dtype)
            for array, dtype in zip(arrays, (U8, U16, U16), strict=True)
        ]

    def __call__(self, x: np.ndarray, effort: float) -> tuple[np.ndarray, np.ndarray]:
        """For `x[T, in]`: `y[T, out]`, and the rows read for each vector."""
        x = np.require(x, np.float32, ["C", "W"])
        wanted, loaded = selection.rows_wanted(effort, self._rows), len(self._arrays[0])
        if wanted >= loaded and len(x) >= DENSE_BATCH:
            return x @ decoder.decode(self._matrix).T, np.full(len(x), loaded, np.uint32)
        counts = np.empty(len(x), np.uint32)
        with _one_at_a_time:
            if len(x) == 1:
                parts = np.zeros((numba.get_num_threads(), self._outputs), np.float32)
                counts[0] = multiply.multiply_one(*self._arrays, x[0], wanted, parts)
                return parts.sum(axis=0, keepdims=True), counts
            y = np.zeros((len(x), self._outputs), np.float32)
            multiply.multiply_many(*self._arrays, x, wanted, y, counts)
        return y, counts


def dense_product(table: np.ndarray, x: np.ndarray) -> np.ndarray:
    """`x @ table.T` in fp32 for an fp16 table. MLX's fp16 product on a CPU is very slow."""
    y = np.empty((len(x), len(table)), np.float32)
    if len(x) < DENSE_BATCH:
        with _one_at_a_time:
            multiply.multiply_halves(table.view(U16), np.require(x, np.float32, ["C", "W"]), y)
    else:
        for start in range(0, len(table), _TABLE_ROWS):
            rows = slice(start, start + _TABLE_ROWS)
            y[:, rows] = x @ table[rows].astype(np.float32).T
    return y


class CpuMultiplier:
    name = "cpu"
    together = staticmethod(one_by_one)

    def __init__(self, threads: int | None = None) -> None:
        if threads:
            numba.set_num_threads(min(threads, numba.config.NUMBA_NUM_THREADS))

    def place(self, matrices: Sequence[Matrix]) -> Product:
        import mlx.core as mx

        residents, outputs = [Resident(matrix) for matrix in matrices], matrices[0].outputs

        def product(
            x: mx.array, experts: mx.array | None, effort: float
        ) -> tuple[mx.array, mx.array]:
            vectors = np.asarray(x)
            if experts is None:
                y, counts = residents[0](vectors, effort)
            else:
                chosen = np.asarray(experts)
                y, counts = np.empty((len(x), outputs), np.float32), np.empty(len(x), np.uint32)
                for expert in np.unique(chosen):
                    its = chosen == expert
                    y[its], counts[its] = residents[expert](vectors[its], effort)
            return mx.array(y), mx.array(counts)

        return product
