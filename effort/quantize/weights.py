"""The source's matrices: read in bands, and held for matmuls while they fit."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from effort.checkpoint import Checkpoint
from effort.checkpoint.weights import Weight
from effort.errors import NonFiniteError
from effort.families import layout
from effort.families.layout import Slot
from effort.io.arrays import to_float32
from effort.quantize.arithmetic import Multiply, PlainArithmetic
from effort.quantize.arrays import Array, detached, evaluated, joined, library

BAND_WEIGHTS = 1 << 25
ROWS = 64  # a band has a multiple of these outputs, and a sample has so many
MOST_HELD = 768 << 20  # a matrix that does not fit is read again each time that it is used
_LARGEST_HALF = 65520  # from here, a value rounds to fp16's infinity


class SourceMatrices:
    def __init__(self, checkpoint: Checkpoint, arithmetic: PlainArithmetic) -> None:
        self._weights, self.arithmetic = dict(checkpoint.weights), arithmetic
        head = layout.head_source(layout.layer_slots(checkpoint.config, 0))
        assert head
        self._weights[layout.HEAD_MATRIX] = self._weights[head.name]
        self.is_tied = head.name == layout.EMBEDDINGS
        self._held: dict[tuple[Slot, bool], list[tuple[slice, Multiply]]] = {}
        self._held_bytes = 0

    def weight(self, slot: Slot) -> Weight:
        return self._weights[slot.name]

    def forward(self, slot: Slot, x: Array, finish: Callable[[Array], Array] = evaluated) -> Array:
        """`x @ W.T`. Under `mx.grad`, `finish` should be `detached`."""
        bands = self._matmuls(slot, transposed=False)
        return joined([finish(multiply(x)) for _, multiply in bands], axis=1)

    def backward(self, slot: Slot, gradient: Array) -> Array:
        """`gradient @ W`."""
        kind = library(gradient)
        total = kind.zeros((len(gradient), slot.shape[1]), kind.float32)
        for rows, multiply in self._matmuls(slot, transposed=True):
            total += detached(multiply(gradient[:, rows]))
        return total

    def release(self) -> None:
        self._held, self._held_bytes = {}, 0

    def _matmuls(self, slot: Slot, transposed: bool) -> Iterator[tuple[slice, Multiply]]:
        if (slot, transposed) in self._held:
            yield from self._held[slot, transposed]
            return
        size = slot.shape[0] * slot.shape[1] * self.arithmetic.held_bytes
        keep, made = self._held_bytes + size <= MOST_HELD, []
        hold = self.arithmetic.hold_transposed if transposed else self.arithmetic.hold
        for rows, band in SourceMatrix(self, slot).bands():
            try:
                multiply = hold(band)
            except NonFiniteError:
                raise NonFiniteError(self.weight(slot).source_name) from None
            made += [(rows, multiply)] * keep
            yield rows, multiply
        if keep:
            self._held[slot, transposed] = made
            self._held_bytes += size


class SourceMatrix:
    """One matrix, with the KL that a squared error costs in each output: its `fisher` information.

    `stored` has the input at each place of a file's row. `coupling` is as in `Sensitivity`, and
    `cache` is for its codebook.
    """

    def __init__(
        self,
        source: SourceMatrices,
        slot: Slot,
        fisher: np.ndarray | None = None,
        stored: np.ndarray | None = None,
        coupling: np.ndarray | None = None,
    ) -> None:
        self.slot, self.arithmetic, self._weight = slot, source.arithmetic, source.weight(slot)
        self.fisher = np.ones(slot.shape[0]) if fisher is None else fisher
        self.stored = np.arange(slot.shape[1]) if stored is None else stored
        self.coupling = coupling
        self.cache: dict[object, Any] = {}

    def band_rows(self) -> list[slice]:
        outputs, inputs = self.slot.shape
        step = max(BAND_WEIGHTS // inputs // ROWS, 1) * ROWS
        return [slice(start, min(start + step, outputs)) for start in range(0, outputs, step)]

    def band(self, start: int, stop: int) -> np.ndarray:
        """Some outputs' weights, in the source's type."""
        if self._weight.interleaved_heads or len(self.band_rows()) == 1:
            return self._whole[start:stop]
        return self._weight.rows(start, stop).read()

    @functools.cached_property
    def _whole(self) -> np.ndarray:
        return self._weight.read()

    def bands(self) -> Iterator[tuple[slice, np.ndarray]]:
        return ((rows, self.band(rows.start, rows.stop)) for rows in self.band_rows())

    def mean_sizes(self, band: np.ndarray) -> np.ndarray:
        """Each output's mean magnitude. Weights that fp16 cannot hold are refused."""
        means, peak = self.arithmetic.row_sizes(band)
        if not peak < _LARGEST_HALF:
            raise NonFiniteError(self._weight.source_name)
        return means.astype(np.float64)

    def sample(self) -> tuple[np.ndarray, float]:
        """`ROWS` rows in fp32, and the Fisher information that each stands for.

        Rows are drawn by how much their errors will cost, and then scaled to one size.
        """
        sizes = np.concatenate([self.mean_sizes(band) for _, band in self.bands()])
        shares = np.cumsum(self.fisher * np.square(sizes))
        picks = np.searchsorted(shares, (np.arange(ROWS) + 0.5) / ROWS * shares[-1])
        rows = np.concatenate([self.band(row, row + 1) for row in picks.tolist()])
        size = sizes.mean() or 1
        scaled = to_float32(rows) * (size / np.maximum(sizes[picks, None], 1e-30))
        return scaled.astype(np.float32), shares[-1] / size**2 / ROWS
