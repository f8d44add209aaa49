"""Encoding a tall matrix, the output head, from bands of rows that arrive one at a time."""

import numpy as np

from effort.backends import Encoder
from effort.formats import Format
from effort.io.arrays import Shape, Tensors


class Bands:
    """Holds the encoded tensors, never the source: a row of them spans every band."""

    def __init__(self, encoder: Encoder, fmt: Format, shape: Shape) -> None:
        self._encoder, self._format, self._outputs = encoder, fmt, shape[0]
        self._whole = {part: np.empty(s.shape, s.dtype) for part, s in fmt.specs(*shape).items()}
        self._done = 0
        self._waiting: np.ndarray | None = None  # rows short of a whole bucket

    def add(self, rows: np.ndarray) -> Tensors:
        """Nothing until the last rows, and then the whole matrix's tensors."""
        size = self._format.size
        if self._waiting is not None:
            missing = size - len(self._waiting)
            self._take(np.concatenate([self._waiting, rows[:missing]]))
            rows = rows[missing:]
        if len(rows):
            self._take(rows)
        if self._done < self._outputs:
            return {}
        whole, self._whole = self._whole, {}
        self._format.finish(whole)
        return whole

    def _take(self, rows: np.ndarray) -> None:
        last = self._done + len(rows) == self._outputs
        count = len(rows) if last else len(rows) - len(rows) % self._format.size
        if count:
            band = self._encoder.encode(rows[:count], self._format)
            self._format.join(self._whole, band, self._done)
        self._done += count
        self._waiting = rows[count:].copy() if count < len(rows) else None
