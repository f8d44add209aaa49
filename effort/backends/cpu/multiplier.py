"""`bucket_mul` on the CPU, behind the `Multiplier` seam."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from effort.backends import one_by_one
from effort.backends.cpu import dense
from effort.backends.cpu.table import KERNELS, Resident
from effort.backends.cpu.workspace import Workspace
from effort.formats import Matrix

if TYPE_CHECKING:
    import mlx.core as mx


class CpuProduct:
    def __init__(self, residents: Sequence[Resident], like: Matrix) -> None:
        self.residents, self.format, self._outputs = residents, like.format, like.outputs

    def __call__(
        self, x: mx.array, experts: mx.array | None, effort: float
    ) -> tuple[mx.array, mx.array]:
        import mlx.core as mx

        vectors = np.asarray(x)
        if experts is None:
            y, counts = self.residents[0](vectors, effort)
        else:
            chosen = np.asarray(experts)
            y, counts = np.empty((len(x), self._outputs), np.float32), np.empty(len(x), np.uint32)
            for expert in np.unique(chosen):
                its = chosen == expert
                y[its], counts[its] = self.residents[expert](vectors[its], effort)
        return mx.array(y), mx.array(counts)

    def compile(self) -> None:
        self.residents[0].compile_prompts()


class CpuMultiplier:
    name = "cpu"
    together = staticmethod(one_by_one)

    def __init__(self, threads: int | None = None) -> None:
        self.work = Workspace(threads)

    def place(self, matrices: Sequence[Matrix]) -> CpuProduct:
        resident = KERNELS[matrices[0].format].resident
        return CpuProduct([resident(self.work, matrix) for matrix in matrices], matrices[0])


def dense_product(table: np.ndarray, x: np.ndarray, threads: int | None = None) -> np.ndarray:
    """`x @ table.T` in fp32. MLX's fp16 product on a CPU is very slow."""
    return dense.multiply(Workspace(threads), table, x)
