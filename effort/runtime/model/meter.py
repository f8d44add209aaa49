"""Counting the weights and bytes that the matmuls read."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import mlx.core as mx
import numpy as np


class Cost(NamedTuple):
    """What one matmul of a matrix has to read, and what the matrix holds in memory."""

    weights: int
    rows: int  # of every rank, loaded or not
    bytes_per_row: float
    fixed_bytes: float  # read whichever rows are chosen
    resident_bytes: float
    in_head: bool = False


class Costs:
    """Several matmuls' costs, as one `Cost` of arrays. All are the head's, or none is."""

    def __init__(self, costs: Sequence[Cost]) -> None:
        fields = np.array([cost[:-1] for cost in costs], np.float64).T
        self.count, self.stacked = len(costs), Cost._make([*fields, costs[0].in_head])


class _Pending(NamedTuple):
    arrays: list[mx.array]
    add_up: Callable[[Meter], None]  # once they are computed


@dataclass
class Totals:
    """Sums over matmuls."""

    weights: float = 0
    weights_read: float = 0
    bytes_read: float = 0
    bytes_resident: float = 0

    def add(self, weights: float, weights_read: float, read: float, resident: float) -> None:
        self.weights += weights
        self.weights_read += weights_read
        self.bytes_read += read
        self.bytes_resident += resident


def _amounts(rows: Any, vectors: int, cost: Cost) -> tuple[float, float, float, float]:
    return (
        vectors * cost.weights,
        rows / cost.rows * cost.weights,
        rows * cost.bytes_per_row + vectors * cost.fixed_bytes,
        vectors * cost.resident_bytes,
    )


@dataclass
class Meter:
    """Counts what the matmuls read, without making the host wait for the device.

    A count that is still lazy keeps its whole graph alive, and nothing else may ever ask for it: no
    one uses the last layer's results for a prompt. So counts are started in batches, and a batch is
    added up when the next one starts, by when it has long been computed.
    """

    BATCH = 1024  # vectors

    _lazy: list[_Pending] = field(default_factory=list)
    _lazy_vectors: int = 0
    _started: list[_Pending] = field(default_factory=list)
    _totals: tuple[Totals, Totals] = field(default_factory=lambda: (Totals(), Totals()))

    def add(self, rows_read: mx.array | np.ndarray, cost: Cost) -> None:
        """`rows_read` has a count for each vector."""
        if isinstance(rows_read, np.ndarray):
            self.count(float(rows_read.sum(dtype=np.float64)), rows_read.size, cost)
        else:
            pending = _Pending([rows_read], lambda meter: meter.add(np.asarray(rows_read), cost))
            self._defer(pending, rows_read.size)

    def add_share(self, counts: list[mx.array], costs: Costs, own: slice, tokens: int) -> None:
        """Count our `own` of a pass's tokens. Joined, `counts` is `[matmuls, tokens, vectors]`."""

        def add_up(meter: Meter) -> None:
            everyone = np.concatenate(list(map(np.asarray, counts)))
            ours = everyone.reshape(costs.count, tokens, -1)[:, own]
            amounts = _amounts(ours.sum(axis=(1, 2)), ours[0].size, costs.stacked)
            meter._totals[costs.stacked.in_head].add(*np.sum(amounts, axis=1).tolist())

        self._defer(_Pending(counts, add_up), costs.count * (own.stop - own.start))

    def _defer(self, pending: _Pending, vectors: int) -> None:
        self._lazy.append(pending)
        self._lazy_vectors += vectors
        if self._lazy_vectors >= self.BATCH:
            self._start_batch()

    def count(self, rows: float, vectors: int, cost: Cost) -> None:
        """As `add`, for a sum that is already known."""
        self._totals[cost.in_head].add(*_amounts(rows, vectors, cost))

    def _start_batch(self) -> None:
        done, self._started, self._lazy, self._lazy_vectors = self._started, self._lazy, [], 0
        mx.async_eval([each.arrays for each in self._started])
        mx.eval([each.arrays for each in done])
        for each in done:
            each.add_up(self)

    def totals(self, head: bool = False) -> Totals:
        """The sums of the layers, or of a head that is stored as buckets."""
        while self._lazy or self._started:
            self._start_batch()
        return self._totals[head]

    @property
    def share(self) -> float:
        """The share of the layers' weights that was read."""
        return self.totals().weights_read / max(self.totals().weights, 1)
