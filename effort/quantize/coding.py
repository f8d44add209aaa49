"""From one matrix, its inputs' factor and its depths to its Fitted tensors."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.linalg import hadamard

from effort.errors import NonFiniteError
from effort.families.layout import Slot
from effort.formats import Fitted, Matrix, fitted, planes
from effort.io.arrays import U8, Tensors, to_float32
from effort.quantize.arithmetic import PlainArithmetic
from effort.quantize.hessian import Factor
from effort.quantize.weights import SourceMatrices

BUCKET = Fitted.size
BLOCK_COLUMNS = 128  # between blocks, errors are passed on by one matrix product
RUN_COLUMNS = 4 * BLOCK_COLUMNS  # BLAS is faster with a run of blocks than with each alone
EVEN_WORTH = 0.5  # of the mean, added to each output's measured worth, which is from few tokens

_ROTATION = (planes.SIGNS[:, None] * hadamard(BUCKET) / 8).astype(np.float32)
_LARGEST_HALF = 65520  # from here, a value rounds to fp16's infinity
_STRIP = 4 * BUCKET  # outputs at once, which fit the cache


class Levelling(NamedTuple):
    gains: np.ndarray
    energies: np.ndarray  # by column: the KL of losing it, for an input of mean square 1


class Coded(NamedTuple):
    matrix: Matrix
    lost: float  # the mean squared error of its output vectors


def level(source: SourceMatrices, slot: Slot, worth: np.ndarray) -> Levelling:
    """Gains for outputs whose squared errors cost `worth`.

    A bucket's error is spread evenly over its levelled outputs, and is in proportion to their mean
    square. It costs least when each gain is `(worth / mean square) ** (1 / 4)`, times any factor.
    """
    worth = (worth + EVEN_WORTH * worth.mean()) / (1 + EVEN_WORTH)
    gains, energies = np.empty(slot.shape[0], U8), np.zeros(slot.shape[1])
    for rows, band in source.bands(slot):
        for start in range(0, len(band), _STRIP):
            sizes = np.abs(to_float32(band[start : start + _STRIP]))
            if not sizes.max() < _LARGEST_HALF:
                raise NonFiniteError(source.weight(slot).source_name)
            these = slice(rows.start + start, rows.start + start + len(sizes))
            means = sizes.mean(axis=1, dtype=np.float32).astype(np.float64)
            wanted = np.sqrt(means * means.mean()) / (worth[these] / worth.mean()) ** 0.25
            gains[these] = planes.gain_bytes(wanted * 2.0**24, 1)
            factors = planes.OUTPUT_FACTORS[gains[these]].astype(np.float64)
            costs = _bucket_means(worth[these] * factors**2).repeat(BUCKET)[: len(sizes)]
            weighing = costs * np.square(planes.SCALES[gains[these]] / planes.HEADROOM)
            peak = weighing.max() or 1  # keeps the sum within fp32
            energies += peak * ((weighing / peak).astype(np.float32) @ np.square(sizes, out=sizes))
    return Levelling(gains, energies)


def _bucket_means(values: np.ndarray) -> np.ndarray:
    return np.add.reduceat(values, np.arange(0, len(values), BUCKET)) / BUCKET


def code(
    source: SourceMatrices,
    slot: Slot,
    gains: np.ndarray,
    factor: Factor,
    choices: Sequence[np.ndarray],
    arithmetic: PlainArithmetic,
) -> list[Coded]:
    """The matrix at each choice of depths. Buckets are independent, so it goes band by band."""
    made, lost = [_empty(slot, depths, gains) for depths in choices], np.zeros(len(choices))
    places = np.argsort(factor.order)
    for rows, band in source.bands(slot):
        rotated = _rotate(band, gains[rows])
        spread = _bucket_means(np.square(planes.OUTPUT_FACTORS[gains[rows]], dtype=np.float64))
        for n, depths in enumerate(choices):
            ordered = rotated.take(factor.order, axis=0), depths[factor.order]
            codes, scales, losses = _code_band(*ordered, factor.feedback, arithmetic)
            tensors = fitted.pack(codes[places], scales[places], depths, gains[rows])
            made[n].format.join(made[n].tensors, tensors, rows.start)
            lost[n] += factor.costs @ losses @ spread
    return [Coded(*pair) for pair in zip(made, lost.tolist(), strict=True)]


def _empty(slot: Slot, depths: np.ndarray, gains: np.ndarray) -> Matrix:
    fmt, (outputs, inputs) = Fitted.of_depths(depths), slot.shape
    tensors: Tensors = {
        p: np.empty(s.shape, s.dtype) for p, s in fmt.specs(outputs, inputs).items()
    }
    return Matrix(fmt, outputs, inputs, tensors | {"depths": depths, "gains": gains})


def _rotate(band: np.ndarray, gains: np.ndarray) -> np.ndarray:
    """Levelled and rotated, as `[in, 64 * n]`."""
    rotated = np.empty((band.shape[1], len(band) + -len(band) % BUCKET), np.float32)
    levels = planes.SCALES[gains] / planes.HEADROOM
    for start in range(0, len(band), BUCKET):
        rows = slice(start, start + BUCKET)
        turn = levels[rows, None] * _ROTATION[: len(levels[rows])]
        np.matmul(to_float32(band[rows]).T, turn, out=rotated[:, rows])
    return rotated


def _code_band(
    weights: np.ndarray, depths: np.ndarray, feedback: np.ndarray, arithmetic: PlainArithmetic
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The codes, scales and squared misses. `weights` turn into errors, from the last column."""
    shape = len(weights), weights.shape[1] // BUCKET
    results = np.zeros(weights.shape, U8), np.zeros(shape, U8), np.empty(shape, np.float32)
    for end in range(len(weights), 0, -RUN_COLUMNS):
        start = max(end - RUN_COLUMNS, 0)
        from_later_runs = feedback[start:end, end:] @ weights[end:]
        for stop in range(end, start, -BLOCK_COLUMNS):
            block = slice(max(stop - BLOCK_COLUMNS, start), stop)
            carried = feedback[block, stop:end] @ weights[stop:end]
            carried += from_later_runs[block.start - start : stop - start]
            given = weights[block], carried, feedback[block, block], depths[block]
            arithmetic.code_block(*given, *(result[block] for result in results))
    return results
