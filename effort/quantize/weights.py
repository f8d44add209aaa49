"""The source's matrices: read in bands, and held for products while they fit."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from effort.checkpoint import Checkpoint
from effort.checkpoint.weights import Weight
from effort.errors import NonFiniteError
from effort.families import layout
from effort.families.layout import Slot
from effort.formats import Fitted
from effort.quantize.arithmetic import Multiply, PlainArithmetic

BAND_WEIGHTS = 1 << 25
MOST_HELD = 768 << 20  # a matrix that does not fit is read again each time that it is used


class SourceMatrices:
    def __init__(self, checkpoint: Checkpoint, arithmetic: PlainArithmetic) -> None:
        self._weights, self._arithmetic = dict(checkpoint.weights), arithmetic
        head = layout.head_source(layout.layer_slots(checkpoint.config, 0))
        assert head
        self._weights[layout.HEAD_MATRIX] = self._weights[head.name]
        self._held: dict[tuple[Slot, bool], list[tuple[slice, Multiply]]] = {}
        self._held_bytes = 0

    def weight(self, slot: Slot) -> Weight:
        return self._weights[slot.name]

    def bands(self, slot: Slot) -> Iterator[tuple[slice, np.ndarray]]:
        """Whole buckets of outputs, and which they are."""
        weight, (outputs, inputs) = self.weight(slot), slot.shape
        step = max(BAND_WEIGHTS // inputs // Fitted.size, 1) * Fitted.size
        whole = weight.read() if weight.interleaved_heads or step >= outputs else None
        for start in range(0, outputs, step):
            rows = slice(start, min(start + step, outputs))
            yield rows, weight.rows(rows.start, rows.stop).read() if whole is None else whole[rows]

    def forward(self, slot: Slot, x: np.ndarray) -> np.ndarray:
        """`x @ W.T`."""
        parts = [multiply(x) for _, multiply in self._products(slot, transposed=False)]
        return parts[0] if len(parts) == 1 else np.concatenate(parts, axis=1)

    def backward(self, slot: Slot, gradient: np.ndarray) -> np.ndarray:
        """`gradient @ W`."""
        total = np.zeros((len(gradient), slot.shape[1]), np.float32)
        for rows, multiply in self._products(slot, transposed=True):
            total += multiply(np.ascontiguousarray(gradient[:, rows]))
        return total

    def release(self) -> None:
        self._held, self._held_bytes = {}, 0

    def _products(self, slot: Slot, transposed: bool) -> Iterator[tuple[slice, Multiply]]:
        if (slot, transposed) in self._held:
            yield from self._held[slot, transposed]
            return
        size = slot.shape[0] * slot.shape[1] * self._arithmetic.held_bytes
        keep, made = self._held_bytes + size <= MOST_HELD, []
        for rows, band in self.bands(slot):
            try:
                multiply = self._arithmetic.hold(_transposed(band) if transposed else band)
            except NonFiniteError:
                raise NonFiniteError(self.weight(slot).source_name) from None
            made += [(rows, multiply)] * keep
            yield rows, multiply
        if keep:
            self._held[slot, transposed] = made
            self._held_bytes += size


def _transposed(band: np.ndarray) -> np.ndarray:
    """In strips that fit the cache, which NumPy's own copy does not use."""
    words = band.view(f"u{band.itemsize}")
    out = np.empty(band.shape[::-1], words.dtype)
    for start in range(0, len(band), 32):
        out[:, start : start + 32] = words[start : start + 32].T
    return out.view(band.dtype)
