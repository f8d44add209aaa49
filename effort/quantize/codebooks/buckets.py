"""The bucket codebook: 64 levelled, rotated outputs share a scale. A column has 0 to 8 bits."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from effort.families.layout import Slot
from effort.formats import Fitted, planes
from effort.formats.fitted import ERROR_AT_DEPTH, HALF_ROW_BYTES, MAX_DEPTH
from effort.io.arrays import F32, U8, Tensors
from effort.quantize.arithmetic import ROTATION
from effort.quantize.arrays import Array, beside, joined, take
from effort.quantize.codebooks import Codebook, priced
from effort.quantize.ldlq import Block, Coded
from effort.quantize.weights import SourceMatrix

BUCKET = Fitted.size


class Levelling(NamedTuple):
    gains: np.ndarray
    energies: np.ndarray  # by column: the KL of losing it, for an input of mean square 1
    across: np.ndarray | None  # the feedback among each bucket's values, as `code_buckets` has it
    left: float  # the share of a stored column's KL that this feedback leaves


@dataclass(frozen=True)
class Buckets(Codebook):
    """Its items are columns, and its options their depths."""

    takes_mlx = True

    def prices(self, slot: Slot) -> dict[str, float]:
        buckets, (outputs, inputs) = -(-slot.shape[0] // BUCKET), slot.shape
        always = 1 + outputs / inputs  # its depth, and its share of the gains
        return {
            str(depth): always + buckets * (depth * HALF_ROW_BYTES + (depth > 0))
            for depth in range(MAX_DEPTH + 1)
        }

    def losses(self, matrix: SourceMatrix, costs: np.ndarray) -> np.ndarray:
        _, energies, _, left = _levelling(matrix)
        shares = priced(ERROR_AT_DEPTH) * np.where(np.arange(MAX_DEPTH + 1), left, 1)
        return np.outer(energies * costs, shares)

    def columns(self, matrix: SourceMatrix, rows: slice, band: np.ndarray) -> Array:
        gains = _levelling(matrix).gains[rows]
        return matrix.arithmetic.rotated(band, planes.SCALES[gains] / planes.HEADROOM)

    def code(self, matrix: SourceMatrix, choice: np.ndarray, block: Block) -> Coded:
        gains, _, across, _ = _levelling(matrix)
        if across is not None:
            across = across[block.rows.start // BUCKET : -(-block.rows.stop // BUCKET)]
        errors, codes, scales, losses = matrix.arithmetic.code_buckets(
            block.weights, block.carried, block.feedback, choice[block.inputs].astype(U8), across
        )
        factors = planes.OUTPUT_FACTORS[gains[block.rows]]
        spread = _bucket_means(np.square(factors, dtype=np.float64))
        lost = beside(losses, block.costs) @ losses @ beside(losses, spread)
        return Coded(errors, (codes, scales), lost)

    def pack(
        self,
        matrix: SourceMatrix,
        choice: np.ndarray,
        rows: slice,
        fields: Sequence[tuple[Array, Array]],
        order: np.ndarray,
    ) -> Tensors:
        by_input, gains = np.argsort(order), _levelling(matrix).gains[rows]
        codes, scales = (take(joined(list(each)), by_input) for each in zip(*fields, strict=True))
        return matrix.arithmetic.pack_buckets(codes, scales, choice.astype(U8), gains)

    def join(self, matrix: SourceMatrix, whole: Tensors, band: Tensors, rows: slice) -> None:
        fmt = Fitted.of_depths(band["depths"])
        if not whole:
            specs = fmt.specs(*matrix.slot.shape)
            whole |= {part: np.empty(spec.shape, spec.dtype) for part, spec in specs.items()}
            whole |= {"depths": band["depths"], "gains": _levelling(matrix).gains}
        fmt.join(whole, band, rows.start)


def _levelling(matrix: SourceMatrix) -> Levelling:
    if Levelling not in matrix.cache:
        matrix.cache[Levelling] = level(matrix)
    return matrix.cache[Levelling]


def level(matrix: SourceMatrix) -> Levelling:
    """Choose each output's gain from its size and its Fisher information.

    A bucket's error is spread evenly over its levelled outputs, and is in proportion to their mean
    square. It costs least when each gain is `(fisher / mean square) ** (1 / 4)`, times any factor.
    Feedback across a bucket does part of that job, so with it the Fisher information counts half.
    """
    fisher, (outputs, inputs) = matrix.fisher, matrix.slot.shape
    gains, energies = np.empty(outputs, U8), np.zeros(inputs)
    power = 0.25 if matrix.coupling is None else 0.125
    for rows, band in matrix.bands():
        means = matrix.mean_sizes(band)
        wanted = means ** (1 - 2 * power) * _bucket_spread(means) ** (2 * power)
        wanted /= (fisher[rows] / fisher.mean()) ** power
        gains[rows] = its = planes.gain_bytes(wanted * 2.0**24, 1)
        costs = _bucket_means(fisher[rows] * np.square(planes.OUTPUT_FACTORS[its], dtype="f8"))
        weighing = costs.repeat(BUCKET)[: len(band)] * np.square(
            planes.SCALES[its] / planes.HEADROOM
        )
        peak = weighing.max() or 1  # keeps the sums within fp32
        energies += peak * matrix.arithmetic.column_energies(band, weighing / peak)
    if matrix.coupling is None:
        return Levelling(gains, energies, None, 1.0)
    return Levelling(gains, energies, *_factored(matrix.coupling, gains))


def _factored(coupling: np.ndarray, gains: np.ndarray) -> tuple[np.ndarray, float]:
    """The LDL factors of the buckets' Fisher matrices, levelled and rotated as their values are."""
    factors = planes.OUTPUT_FACTORS[gains].astype(np.float64).reshape(-1, BUCKET, 1)
    turn = factors / (factors.max() or 1) * ROTATION
    rotated = turn.swapaxes(1, 2) @ coupling @ turn
    sizes = np.einsum("nii->n", rotated)[:, None, None] / BUCKET
    floor = np.where(sizes > 0, 1e-4 * sizes, 1e-30)  # an output of zeros has no gain
    root = np.linalg.cholesky(rotated + floor * np.eye(BUCKET)).swapaxes(1, 2)
    pivots = root.diagonal(axis1=1, axis2=2)[..., None]
    costs = np.square(pivots)
    across = np.triu(root / pivots, 1) + np.eye(BUCKET) * costs / costs.max(axis=1, keepdims=True)
    return across.astype(F32, order="C"), min(float(costs.mean() / (sizes.mean() or 1)), 1)


def _bucket_means(values: np.ndarray) -> np.ndarray:
    return np.add.reduceat(values, np.arange(0, len(values), BUCKET)) / BUCKET


def _bucket_spread(values: np.ndarray) -> np.ndarray:
    """For each output, the mean of its bucket."""
    return (_bucket_means(values) / _bucket_means(np.ones_like(values))).repeat(BUCKET)[
        : len(values)
    ]
