"""What a matrix's inputs say about its errors: which cost most, and which can cancel others."""

from __future__ import annotations

import functools
import math
from typing import NamedTuple

import numpy as np
from scipy.linalg import lapack

from effort.errors import EffortError
from effort.quantize.arithmetic import Block, PlainArithmetic

BLOCK_TOKENS = 512

# Chance correlations grow with the inputs per token, and feedback that trusts them does harm on
# other text. So each input's own square counts for more, by this share.
DAMPING, DAMPING_PER_INPUT = 0.02, 0.4
QUIET_INPUTS = 0.05  # of the median square, added to each: other text may wake a silent input
PRIOR_TOKENS = 256  # an expert's inputs are eked out with so many of its whole layer's


class Factor(NamedTuple):
    """A moment `M` as `F.T @ diag(costs) @ F`, for the inputs in `order`, the quietest first.

    Columns are coded from the last. `F` is unit upper triangular: `feedback[j, i]` is the share of
    column `i`'s error that column `j` takes on, and `costs[j]` what its own miss then costs.
    """

    order: np.ndarray
    feedback: np.ndarray
    costs: np.ndarray


class Inputs:
    """The vectors that a projection was given, by expert. q, k and v share theirs."""

    def __init__(
        self, arithmetic: PlainArithmetic, experts: int, width: int, hidden_size: int
    ) -> None:
        self._arithmetic, self._width = arithmetic, width
        self._is_shared = width == hidden_size  # whether an input means the same to every expert
        self._blocks: list[list[Block]] = [[] for _ in range(experts)]
        self._squares = np.zeros((experts, width), np.float32)
        self.counts = np.zeros(experts, int)

    def add(self, x: np.ndarray, experts: np.ndarray) -> None:
        for expert in np.unique(experts):
            its = x if len(self.counts) == 1 else x[experts == expert]
            self._squares[expert] += np.einsum("ti,ti->i", its, its)
            self.counts[expert] += len(its)
            for start in range(0, len(its), BLOCK_TOKENS):
                block = self._arithmetic.narrow(its[start : start + BLOCK_TOKENS])
                self._blocks[expert].append(block)
        if not np.isfinite(self._squares).all():
            raise EffortError("the model's activations are not finite on the calibration text")

    def share(self, expert: int) -> float:
        """Of the vectors, but halfway to an even share: other text may favour other experts."""
        return (self.counts[expert] / max(self.counts.sum(), 1) + 1 / len(self.counts)) / 2

    def factor(self, expert: int, sinks: np.ndarray | None = None) -> Factor:
        """The outer products of `sinks` are added to the mean of the inputs' own."""
        count, prior = self.counts[expert], PRIOR_TOKENS * (len(self.counts) > 1)
        pooled = self._squares.sum(axis=0) / max(self.counts.sum(), 1)
        squares, blocks = self._squares[expert] + prior * pooled, self._blocks[expert]
        if sinks is not None:
            squares = squares + count * np.square(sinks).sum(axis=0)
            blocks = [*blocks, self._arithmetic.narrow(sinks * math.sqrt(count))]
        order = np.argsort(squares, kind="stable")
        moment = self._arithmetic.gram(blocks, order)
        if prior and self._is_shared:
            moment += (prior * self._pooled_moment).take(order, axis=0).take(order, axis=1)
        damping = DAMPING + DAMPING_PER_INPUT * min(self._width / max(count + prior, 1), 2)
        typical = np.median(squares) or squares.mean() or 1
        diagonal = np.maximum(moment.diagonal(), squares[order])
        np.fill_diagonal(moment, diagonal * (1 + damping) + QUIET_INPUTS * typical)

        # LAPACK sees the transpose, so its lower factor is left here as an upper one.
        _, failed = lapack.spotrf(moment.T, lower=True, clean=False, overwrite_a=True)
        assert not failed, "damping keeps a moment positive definite"
        pivots = moment.diagonal().copy()
        for row, pivot in enumerate(pivots):
            moment[row, row:] /= pivot
        return Factor(order, moment, np.square(pivots, dtype=np.float64) / max(count + prior, 1))

    @functools.cached_property
    def _pooled_moment(self) -> np.ndarray:
        blocks = [block for its in self._blocks for block in its]
        upper = np.triu(self._arithmetic.gram(blocks, np.arange(self._width)))
        return (upper + np.triu(upper, 1).T) / np.float32(max(self.counts.sum(), 1))
