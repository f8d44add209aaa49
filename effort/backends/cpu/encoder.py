"""The CPU encoder."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING

import numpy as np

from effort.formats import Format
from effort.io.arrays import Allocate, Tensors

if TYPE_CHECKING:
    from effort.backends.cpu.workspace import Workspace


class CpuEncoder:
    """LLVM is imported on first use, so a dry run or a finished conversion never waits for it."""

    name = "cpu"

    @functools.cached_property
    def _work(self) -> Workspace:
        from effort.backends.cpu.workspace import Workspace

        return Workspace()

    def to_half(self, weights: np.ndarray, allocate: Allocate = np.empty) -> np.ndarray:
        from effort.backends.cpu import dense, halves

        return dense.to_half(halves.as_source(weights), allocate)

    def encode(self, weights: np.ndarray, fmt: Format, allocate: Allocate = np.empty) -> Tensors:
        from effort.backends.cpu import halves
        from effort.backends.cpu.table import KERNELS

        fmt.check_shape(*weights.shape)
        out = {name: allocate(s.shape, s.dtype) for name, s in fmt.specs(*weights.shape).items()}
        with self._work.lock:
            KERNELS[fmt].encode(self._work, halves.as_source(weights), fmt, out)
        return out
