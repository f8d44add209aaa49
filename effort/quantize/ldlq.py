"""Error feedback for any codebook: GPTQ (Frantar et al., 2022) as QuIP's LDLQ (Chee et al., 2023).

With the Hessian as `F.T @ diag(D) @ F`, an error `E = W - Q` costs `sum(D[j] * (F @ E)[j]**2)`.
`F` is unit upper triangular. So the columns are coded from the last, and column `j` aims at
`W[j] + F[j, j + 1:] @ E[j + 1:]`: what it then misses is all that it adds to the cost.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

RUN_COLUMNS = 512  # BLAS is faster with a run of blocks than with each alone


class Factor(NamedTuple):
    """The LDL factor of a Hessian whose inputs are in `order`, the quietest first."""

    order: np.ndarray
    feedback: np.ndarray | None  # F, or None for no feedback
    costs: np.ndarray  # D


class Block(NamedTuple):
    """Neighbouring columns of the coding order, and what those coded before them pass on."""

    inputs: np.ndarray
    weights: np.ndarray  # `[columns, outputs]`, which a coder may overwrite
    carried: np.ndarray  # to be added to what each column aims at
    feedback: np.ndarray | None  # among these columns
    costs: np.ndarray
    rows: slice  # the outputs


class Coded(NamedTuple):
    errors: np.ndarray  # the weights, less their decoded values
    fields: Any  # for the codebook to pack
    lost: float  # the mean squared error that the block adds to the output vectors


def ldlq(
    weights: np.ndarray, rows: slice, factor: Factor, size: int, code: Callable[[Block], Coded]
) -> tuple[list[Any], float]:
    """Code `weights[in, outputs]` in blocks of `size`: each one's fields, and the loss."""
    errors, feedback, fields, lost = weights.take(factor.order, axis=0), factor.feedback, [], 0.0
    for end in range(len(errors), 0, -RUN_COLUMNS):
        start = max(end - RUN_COLUMNS, 0)
        if feedback is not None:
            from_later_runs = feedback[start:end, end:] @ errors[end:]
        for stop in range(end, start, -size):
            some = slice(max(stop - size, start), stop)
            if feedback is None:
                carried, within = np.zeros_like(errors[some]), None
            else:
                carried, within = feedback[some, stop:end] @ errors[stop:end], feedback[some, some]
                carried += from_later_runs[some.start - start : stop - start]
            block = factor.order[some], errors[some], carried, within, factor.costs[some], rows
            coded = code(Block(*block))
            errors[some], lost = coded.errors, lost + coded.lost
            fields.append(coded.fields)
    return fields[::-1], lost


def nested_order(squares: np.ndarray, nesting: tuple[int, ...]) -> np.ndarray:
    """The inputs, the quietest first, but with no run of a size in `nesting` split."""
    keys = [squares]
    for size in reversed([size for size in nesting if not len(squares) % size]):
        keys += [
            np.arange(len(squares)) // size,
            squares.reshape(-1, size).sum(axis=1).repeat(size),
        ]
    return np.lexsort(keys)
