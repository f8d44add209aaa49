"""Attention sinks: the few tokens, such as the first, that every later one attends to.

They can hold nineteen twentieths of a matrix's Fisher information, and so make all its columns seem
precious. But they have nearly the same input in every text, and feedback can cancel the error in
one direction for next to nothing. So they count as part of the Hessian instead.

A massive activation makes a sink too, though its gradient is ordinary: it multiplies every error.
"""

from __future__ import annotations

import numpy as np

from effort.quantize.arrays import Array, sums_of_squares, take

_EACH_WINDOW = 2
_HEAVY = 16  # times the median token's information
_ALIKE = 0.8  # the cosine with an input from another window: a token that does not recur is no sink
_LEAST_SHARE = 0.25  # of the information, to be worth a Hessian of its own

Sinks = dict[int, np.ndarray]  # their inputs, for each expert that has any


class Candidates:
    """Of one projection: the tokens with the most information."""

    def __init__(self) -> None:
        self._found: list[tuple[np.ndarray, ...]] = []

    def add(self, window: int, inputs: Array, gradients: Array, experts: np.ndarray) -> None:
        lengths = sums_of_squares(inputs, 1)
        loudness = np.maximum(lengths / (np.median(lengths) or np.inf), 1, dtype=np.float64)
        sizes = sums_of_squares(gradients, 1) * loudness
        top = np.argsort(sizes, kind="stable")[-_EACH_WINDOW:]
        top = top[sizes[top] > _HEAVY * np.median(sizes)]
        x, gradient = np.asarray(take(inputs, top)), np.asarray(take(gradients, top))
        squares = np.square(gradient, dtype=np.float64)
        self._found.append((np.full(len(top), window), experts[top], x, squares, loudness[top]))

    def split(self, total: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, Sinks]:
        """From each output's squared gradients, summed with the windows' `weights`: the other
        tokens' sums, and the sinks' inputs.

        Those are scaled so that their outer products add to a Hessian that is a mean over the
        vectors of all the experts.
        """
        window, expert, inputs, squares, loudness = map(
            np.concatenate, zip(*self._found, strict=True)
        )
        squares *= weights[window, None]
        directions = inputs / (np.linalg.norm(inputs, axis=1, keepdims=True) + 1e-30)
        alike = (directions @ directions.T > _ALIKE) & (expert == expert[:, None])
        recurs = (alike & (window != window[:, None])).any(axis=1)
        expert, inputs, squares = expert[recurs], inputs[recurs], squares[recurs]
        rest, sizes = np.maximum(total - squares.sum(axis=0), 0), squares.sum(axis=1)
        if loudness[recurs] @ sizes <= _LEAST_SHARE * total.sum() or not rest.any():
            return total, {}
        scaled = (inputs * np.sqrt(sizes / rest.sum())[:, None]).astype("f4")
        return rest, {int(n): scaled[expert == n] for n in np.unique(expert)}
