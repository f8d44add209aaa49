"""Coding buckets with error feedback, and factoring a Hessian: the right answers, in NumPy."""

from __future__ import annotations

import numpy as np

from effort.formats.fitted import SCALES_TRIED, Fitted
from effort.formats.planes import SCALES
from effort.io.arrays import F32, U8

BUCKET = Fitted.size


def code_buckets(
    weights: np.ndarray,
    carried: np.ndarray,
    feedback: np.ndarray | None,
    depths: np.ndarray,
    across: np.ndarray | None = None,
) -> tuple[np.ndarray, ...]:
    """Code rotated `weights[columns, 64 * n]`, the last column first.

    Column `j` aims at its weights, plus `carried[j]`, plus `feedback[j, i]` times the error of each
    later column `i`. It gives the errors, in the place of `weights`, the codes, the scales
    `[columns, n]` and each bucket's squared miss.

    With `across[n, 64, 64]`, the values of a bucket pass their errors on to each other in the same
    way. Above its diagonal is their feedback, and on it what each one's squared miss costs.
    """
    shape = len(weights), weights.shape[1] // BUCKET
    codes, scales, losses = np.zeros(weights.shape, U8), np.zeros(shape, U8), np.empty(shape, F32)
    for j in reversed(range(len(weights))):
        target = weights[j] + carried[j]
        if feedback is not None:
            target += feedback[j, j + 1 :] @ weights[j + 1 :]
        target, depth = target.reshape(-1, BUCKET), int(depths[j])
        decoded = np.zeros_like(target)
        if depth:
            scales[j], aims = _best_scales(target, depth, across)
            cells, decoded = _rounded(aims, scales[j], depth)
            codes[j] = cells.ravel().astype(np.uint8) << (8 - depth)
        losses[j] = np.square(target - decoded).sum(axis=1)
        weights[j] -= decoded.ravel()
    return weights, codes, scales, losses


def _rounded(buckets: np.ndarray, scales: np.ndarray, depth: int) -> tuple[np.ndarray, np.ndarray]:
    """Each value's cell, counted from the lowest, and the middle of that cell."""
    levels = 2 ** (depth - 1)
    widths = SCALES[scales][..., None] / np.float32(levels)
    cells = np.floor(buckets / np.where(widths > 0, widths, np.inf)).clip(-levels, levels - 1)
    return cells + levels, (cells + 0.5) * widths


def _best_scales(
    buckets: np.ndarray, depth: int, across: np.ndarray | None
) -> tuple[np.ndarray, np.ndarray]:
    """With the values that are to be rounded under each."""
    reaching = np.searchsorted(SCALES, np.abs(buckets).max(axis=1))
    tried = (reaching + 1 - np.arange(SCALES_TRIED)[:, None]).clip(1, 255)
    aims, costs = np.repeat(buckets[None], SCALES_TRIED, axis=0), np.ones(BUCKET, F32)
    if across is not None:
        costs = across.diagonal(axis1=1, axis2=2)
        for k in reversed(range(1, BUCKET)):
            error = buckets[:, k, None] - _rounded(aims[..., k, None], tried, depth)[1]
            aims[..., :k] += across[:, :k, k] * error
    losses = (costs * np.square(aims - _rounded(aims, tried, depth)[1])).sum(axis=2)
    best = losses.argmin(axis=0), np.arange(len(buckets))
    return np.where(reaching > 0, tried[best], 0), aims[best]


def factor_rows(rows: np.ndarray, added: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The first rows of `F` and of `D`, where `F.T @ diag(D) @ F` has `rows` as its first.

    `added` goes on their diagonal, and what lies below it is not read.
    """
    upper = np.triu(rows.astype(np.float64)) + np.eye(*rows.shape) * added[:, None]
    block = upper[:, : len(rows)]
    block += np.triu(block, 1).T
    root = np.linalg.cholesky(block)
    return np.linalg.solve(root * root.diagonal(), upper), root.diagonal() ** 2
