"""Error feedback for any codebook: GPTQ (Frantar et al., 2022) as QuIP's LDLQ (Chee et al., 2023).

With the Hessian as `F.T @ diag(D) @ F`, an error `E = W - Q` costs `sum(D[j] * (F @ E)[j]**2)`.
`F` is unit upper triangular. So the columns are coded from the last, and column `j` aims at
`W[j] + F[j, j + 1:] @ E[j + 1:]`: what it then misses is all that it adds to the cost.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from effort.quantize.arrays import Array, evaluated, library, take

# Runs of neighbouring inputs may share a scale. One order, and so one factor, serves all.
NESTING = (256, 128, 64, 32, 16)
RUN_COLUMNS = 512  # BLAS is faster with a run of blocks than with each alone


class Factor(NamedTuple):
    """The LDL factor of a Hessian whose inputs are in `order`, the quietest first."""

    order: np.ndarray
    feedback: Array | None  # F, or None for no feedback
    costs: np.ndarray  # D


class Block(NamedTuple):
    """Neighbouring columns of the coding order, and what those coded before them pass on."""

    inputs: np.ndarray
    weights: Array  # `[columns, outputs]`, which a coder may overwrite
    carried: Array  # to be added to what each column aims at
    feedback: Array | None  # among these columns
    costs: np.ndarray
    rows: slice  # the outputs


class Coded(NamedTuple):
    errors: Array  # the weights, less their decoded values
    fields: Any  # for the codebook to pack
    lost: Array | float  # the mean squared error that the block adds to the output vectors


def runs(columns: int, size: int = RUN_COLUMNS) -> list[tuple[int, int]]:
    """Where each starts and ends, the last first."""
    return [(max(end - size, 0), end) for end in range(columns, 0, -size)]


def carried(feedback: Array, errors: Array, run: slice) -> Array:
    """What the errors of all later runs pass on to the columns of this one."""
    return feedback[run, run.stop :] @ errors[run.stop :]


Carry = Callable[[Array, Array, slice], Array]


def ldlq(
    weights: Array,
    rows: slice,
    factor: Factor,
    size: int,
    code: Callable[[Block], Coded],
    carry: Carry = carried,
) -> tuple[list[Any], float]:
    """Code `weights[in, outputs]` in blocks of `size`: each one's fields, and the loss."""
    errors, feedback, fields, lost = take(weights, factor.order), factor.feedback, [], 0.0
    for start, end in runs(len(errors), max(size, RUN_COLUMNS)):
        run = errors[start:end]  # changed on its own, since MLX may copy an array to change it
        if feedback is not None:
            from_later_runs = carry(feedback, errors, slice(start, end))
        for first, stop in runs(end - start, size):
            own, some = slice(first, stop), slice(start + first, start + stop)
            if feedback is None:
                passed, within = library(run).zeros_like(run[own]), None
            else:
                passed, within = feedback[some, some.stop : end] @ run[stop:], feedback[some, some]
                passed += from_later_runs[own]
            block = factor.order[some], run[own], passed, within, factor.costs[some], rows
            coded = code(Block(*block))
            run[own], lost = coded.errors, lost + coded.lost
            fields.append(coded.fields)
        errors[start:end] = evaluated([run, lost, fields])[0]
    return fields[::-1], float(np.asarray(lost))


def nested_order(squares: np.ndarray) -> np.ndarray:
    """The inputs, the quietest first, but with no run of a size in `NESTING` split."""
    keys = [squares]
    for size in reversed([size for size in NESTING if not len(squares) % size]):
        keys += [
            np.arange(len(squares)) // size,
            squares.reshape(-1, size).sum(axis=1).repeat(size),
        ]
    return np.lexsort(keys)
