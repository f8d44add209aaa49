"""Counting what the products read."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import NamedTuple

import mlx.core as mx
import numpy as np


class Cost(NamedTuple):
    """What one product of a matrix has to read, and what the matrix holds in memory."""

    weights: int
    rows: int  # of every rank, loaded or not
    bytes_per_row: float
    fixed_bytes: float  # read whichever rows are chosen
    resident_bytes: float
    in_head: bool = False


@dataclass
class Totals:
    """Sums over products."""

    weights: float = 0
    weights_read: float = 0
    bytes_read: float = 0
    bytes_resident: float = 0


@dataclass
class Meter:
    """Counts what the products read, without making the host wait for the device.

    A count that is still lazy keeps its whole graph alive, and nothing else may ever ask for it: no
    one uses the last layer's results for a prompt. So counts are started in batches, and a batch is
    added up when the next one starts, by when it has long been computed.
    """

    BATCH = 1024  # vectors

    _lazy: list[tuple[mx.array, Cost]] = field(default_factory=list)
    _lazy_vectors: int = 0
    _started: list[tuple[mx.array, Cost]] = field(default_factory=list)
    _totals: tuple[Totals, Totals] = field(default_factory=lambda: (Totals(), Totals()))

    def add(self, rows_read: mx.array | np.ndarray, cost: Cost) -> None:
        """`rows_read` has a count for each vector."""
        if isinstance(rows_read, np.ndarray):
            self.count(float(rows_read.sum(dtype=np.float64)), rows_read.size, cost)
            return
        self._lazy.append((rows_read, cost))
        self._lazy_vectors += rows_read.size
        if self._lazy_vectors >= self.BATCH:
            self._start_batch()

    def count(self, rows: float, vectors: int, cost: Cost) -> None:
        """As `add`, for a sum that is already known."""
        totals = self._totals[cost.in_head]
        totals.weights += vectors * cost.weights
        totals.weights_read += rows / cost.rows * cost.weights
        totals.bytes_read += rows * cost.bytes_per_row + vectors * cost.fixed_bytes
        totals.bytes_resident += vectors * cost.resident_bytes

    def _start_batch(self) -> None:
        done, self._started, self._lazy, self._lazy_vectors = self._started, self._lazy, [], 0
        mx.async_eval([rows_read for rows_read, _ in self._started])
        mx.eval([rows_read for rows_read, _ in done])
        for rows_read, cost in done:
            self.add(np.asarray(rows_read), cost)

    def totals(self, head: bool = False) -> Totals:
        """Of the layers, or of a head that is stored as buckets."""
        while self._lazy or self._started:
            self._start_batch()
        return self._totals[head]

    @property
    def share(self) -> float:
        """Of the layers' rows, each counted by its length."""
        return self.totals().weights_read / max(self.totals().weights, 1)
