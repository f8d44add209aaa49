"""What the kernels of one encoder or multiplier share: threads and scratch memory."""

import math
from typing import Any

import numpy as np

from effort.backends.cpu.flow import LINE
from effort.backends.cpu.pool import POOL, Phase, Program, core_count

_SLACK = 4 * LINE  # a vector that starts inside an array may end past it


def aligned(shape: int | tuple[int, ...], dtype: Any) -> np.ndarray:
    """Zeros that start on a cache line, with room after them for a kernel to read too far."""
    size = (shape if isinstance(shape, int) else math.prod(shape)) * np.dtype(dtype).itemsize
    memory = np.zeros(size + LINE + _SLACK, np.uint8)
    start = -memory.ctypes.data % LINE
    return memory[start : start + size].view(dtype).reshape(shape)


class Workspace:
    """Hold `lock` for as long as scratch memory holds anything that matters."""

    lock = POOL.lock

    def __init__(self, threads: int | None = None) -> None:
        self.threads = threads or core_count()
        self._memory: dict[object, np.ndarray] = {}

    def scratch(self, name: object, shape: int | tuple[int, ...], dtype: Any) -> np.ndarray:
        """The same memory each time that it is large enough, so that it stays in the cache."""
        size = (shape if isinstance(shape, int) else math.prod(shape)) * np.dtype(dtype).itemsize
        if name not in self._memory or len(self._memory[name]) < size:
            self._memory[name] = aligned(size, np.uint8)
        return self._memory[name][:size].view(dtype).reshape(shape)

    def run(self, *phases: Phase) -> None:
        self.start(Program(phases))

    def start(self, program: Program) -> None:
        POOL.run(program, self.threads)
