"""Memory that is used again, since the first touch of a fresh page costs more than a copy."""

import numpy as np

from effort.io.arrays import Shape, Spec

ALIGNMENT = 64
PAGE = 16 << 10  # Apple Silicon's; Metal reads weights in place when they start on one


class Arena:
    """An `allocate` whose arrays last until `reset`. Pages count only once they are touched."""

    def __init__(self, capacity: int) -> None:
        self._memory = np.empty(capacity + (1 << 16), np.uint8)
        self.reset()

    def reset(self) -> "Arena":
        self._used = -self._memory.ctypes.data % PAGE
        return self

    def __call__(self, shape: Shape, dtype: np.dtype) -> np.ndarray:
        count = Spec(np.dtype(dtype), shape).nbytes
        if self._used + count > len(self._memory):
            return np.empty(shape, dtype)
        block = self._memory[self._used : self._used + count]
        self._used += count + -count % ALIGNMENT
        return block.view(dtype).reshape(shape)
