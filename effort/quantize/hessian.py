"""Hessians: which of a matrix's errors cost most, and which can cancel others."""

from __future__ import annotations

import functools
import math

import numpy as np

from effort.errors import EffortError
from effort.quantize.arithmetic import Narrowed, PlainArithmetic
from effort.quantize.arrays import Array, beside, sums_of_squares, take
from effort.quantize.ldlq import Factor

BLOCK_TOKENS = 512

# Chance correlations grow with the inputs per token, and feedback that trusts them does harm on
# other text. So the correlations are divided by one plus this damping.
DAMPING, DAMPING_PER_INPUT = 0.03, 1.6
_SINKS_DAMPING = 0.05  # their inputs vary little between texts
QUIET_INPUTS = 0.12  # of the median square, added to each: other text may wake a silent input
PRIOR_TOKENS = 256  # an expert's inputs are eked out with so many of its whole layer's
# Times the median token's length. A massive activation would swamp the Hessian, and call for
# corrections that no code can hold. The norm after it makes only its relative error count.
LONGEST_TOKEN = 4
_DIRECTIONS = 64  # that `estimated_costs` finds


def _caps(x: Array) -> np.ndarray:
    """The share of each token of `x[tokens, in]` that `LONGEST_TOKEN` allows."""
    squares = sums_of_squares(x, 1)
    if not np.isfinite(squares).all():
        raise EffortError("the model's activations are not finite on the calibration text")
    most = LONGEST_TOKEN**2 * np.median(squares[squares > 0]) if squares.any() else 1
    return np.sqrt(most / np.maximum(squares, most))


def capped(x: Array) -> Array:
    shares = _caps(x)
    return x * beside(x, shares[:, None]) if shares.min() < 1 else x


def _damping(width: int, tokens: float) -> float:
    return DAMPING + DAMPING_PER_INPUT * min(width / max(tokens, 1), 1)


def _quiet(squares: np.ndarray) -> float:
    return QUIET_INPUTS * float(np.median(squares) or squares.mean() or 1)


def estimated_costs(x: Array, tokens: float) -> np.ndarray:
    """What `Factor.costs` will be after `tokens` tokens, by input, from a few tokens `x`.

    Feedback cancels the error along the directions that inputs share. Half of the tokens give the
    strongest of those, and the other half what lies outside them.
    """
    squares = sums_of_squares(x, 0, np.float64) / len(x)
    width, quiet = len(squares), _quiet(squares)
    count = min(_DIRECTIONS, width // 4, len(x) // 4)
    left = np.ones(width)
    if count:
        # The inputs are brought to one size, but in the thin matrices, which spares copies of `x`.
        sizes = beside(x, np.sqrt(squares + quiet).astype(np.float32)[:, None])
        seen, unseen = x[::2], x[1::2]
        picks = seen[:: len(seen) // count][:count].T / sizes / sizes
        basis = beside(x, np.linalg.qr(np.asarray(seen.T @ (seen @ picks) / sizes))[0])
        along, back = unseen @ (basis / sizes), basis * sizes
        explained = ((2 * (unseen.T @ along) - back @ (along.T @ along)) * back).sum(axis=1)
        rest = 1 - np.asarray(explained) / (sums_of_squares(unseen, 0) + 1e-9 * (squares + quiet))
        left = np.clip(rest / (1 - count / width), 0, 1)
    damping = _damping(width, tokens)
    return (squares * (left + damping) + quiet) / (1 + damping)


class Hessians:
    """The vectors that a projection was given, by expert. q, k and v share theirs."""

    def __init__(
        self, arithmetic: PlainArithmetic, experts: int, width: int, hidden_size: int
    ) -> None:
        self._arithmetic, self._width = arithmetic, width
        self._is_shared = width == hidden_size  # whether an input means the same to every expert
        self._blocks: list[list[Narrowed]] = [[] for _ in range(experts)]
        self._squares = np.zeros((experts, width), np.float32)
        self._prior = PRIOR_TOKENS * (experts > 1)
        self.counts = np.zeros(experts, int)

    def add(self, x: Array, experts: np.ndarray) -> None:
        shares = _caps(x)
        for expert in np.unique(experts):
            tokens = np.flatnonzero(experts == expert)
            its = x if len(self.counts) == 1 else take(x, tokens)
            self.counts[expert] += len(its)
            for start in range(0, len(its), BLOCK_TOKENS):
                some = slice(start, start + BLOCK_TOKENS)
                block = self._arithmetic.narrow(its[some], shares[tokens[some]])
                self._blocks[expert].append(block)
                self._squares[expert] += block.squares

    def share(self, expert: int) -> float:
        """Of the vectors, but halfway to an even share: other text may favour other experts."""
        return (self.counts[expert] / max(self.counts.sum(), 1) + 1 / len(self.counts)) / 2

    def squares(self, expert: int, sinks: np.ndarray | None = None) -> np.ndarray:
        """The Hessian's diagonal, times its count of tokens."""
        pooled = self._squares.sum(axis=0) / max(self.counts.sum(), 1)
        squares = self._squares[expert] + self._prior * pooled
        if sinks is None:
            return squares
        return squares + self._sinks_count(expert) * np.square(sinks).sum(0)

    def _sinks_count(self, expert: int) -> float:
        """Sinks are scaled for all the vectors, and an expert's costs count only by its share."""
        return (self.counts[expert] + self._prior) / self.share(expert)

    def factor(
        self, expert: int, order: np.ndarray, sinks: np.ndarray | None = None, ridge: float = 0
    ) -> Factor:
        """Of the mean of `x x.T`, plus the outer products of `sinks`, plus `ridge` times `I`."""
        count, blocks = self.counts[expert], self._blocks[expert]
        squares, tokens = self.squares(expert), max(count + self._prior, 1)
        damping = _damping(self._width, tokens)
        added = damping * squares + _quiet(squares) + (1 + damping) * ridge * tokens
        if sinks is not None:
            shares = np.full(len(sinks), math.sqrt(self._sinks_count(expert) * (1 + damping)))
            blocks = [*blocks, self._arithmetic.narrow(sinks, shares)]
            added += _SINKS_DAMPING * blocks[-1].squares
        hessian = self._arithmetic.gram(blocks, order)
        if self._prior and self._is_shared:
            hessian += take(take(self._prior * self._pooled, order), order, axis=1)
        diagonal = np.maximum(hessian.diagonal(), squares[order]) + added[order]
        feedback, pivots = self._arithmetic.factor(hessian, diagonal.astype(np.float32))
        return Factor(order, feedback, pivots / tokens / (1 + damping))

    @functools.cached_property
    def _pooled(self) -> Array:
        blocks = [block for its in self._blocks for block in its]
        gram = self._arithmetic.gram(blocks, np.arange(self._width))
        return self._arithmetic.symmetric(gram) / max(int(self.counts.sum()), 1)
