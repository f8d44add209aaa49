"""The CPU's `Multiplier`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from effort.backends import one_by_one
from effort.backends.cpu import dense
from effort.backends.cpu.table import KERNELS, Packed
from effort.backends.cpu.workspace import Workspace
from effort.formats import Matrix

if TYPE_CHECKING:
    import mlx.core as mx


class CpuMatmul:
    def __init__(self, packed: Packed) -> None:
        self.packed = packed

    def __call__(
        self, x: mx.array, experts: mx.array | None, effort: float
    ) -> tuple[mx.array, mx.array]:
        import mlx.core as mx

        chosen = None if experts is None else np.asarray(experts)
        y, counts = self.packed(np.asarray(x), chosen, effort)
        return mx.array(y), mx.array(counts)


class CpuMultiplier:
    name = "cpu"
    together = staticmethod(one_by_one)

    def __init__(self, threads: int | None = None) -> None:
        self.work = Workspace(threads)

    def place(self, matrices: Sequence[Matrix]) -> CpuMatmul:
        return CpuMatmul(KERNELS[matrices[0].format].pack(self.work, matrices))


def dense_matmul(table: np.ndarray, x: np.ndarray, threads: int | None = None) -> np.ndarray:
    """`x @ table.T` in fp32. MLX's fp16 matmul on a CPU is very slow."""
    return dense.multiply(Workspace(threads), table, x)
