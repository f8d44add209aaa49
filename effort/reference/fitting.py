"""Coding buckets with error feedback, and factoring a Hessian: the right answers, in NumPy."""

from __future__ import annotations

import numpy as np

from effort.formats.fitted import SCALES_TRIED, Fitted
from effort.formats.planes import SCALES
from effort.io.arrays import F32, U8

BUCKET = Fitted.size


def code_buckets(
    weights: np.ndarray, carried: np.ndarray, feedback: np.ndarray | None, depths: np.ndarray
) -> tuple[np.ndarray, ...]:
    """Code rotated `weights[columns, 64 * n]`, the last column first.

    Column `j` aims at its weights, plus `carried[j]`, plus `feedback[j, i]` times the error of each
    later column `i`. It gives the errors, in the place of `weights`, the codes, the scales
    `[columns, n]` and each bucket's squared miss.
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
            scales[j] = _best_scales(target, depth)
            cells, decoded = _rounded(target, scales[j], depth)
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


def _best_scales(buckets: np.ndarray, depth: int) -> np.ndarray:
    reaching = np.searchsorted(SCALES, np.abs(buckets).max(axis=1))
    tried = (reaching + 1 - np.arange(SCALES_TRIED)[:, None]).clip(1, 255)
    errors = np.square(buckets - _rounded(buckets, tried, depth)[1]).sum(axis=2)
    return np.where(reaching > 0, tried[errors.argmin(axis=0), np.arange(len(buckets))], 0)


def factor_rows(rows: np.ndarray, added: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The first rows of `F` and of `D`, where `F.T @ diag(D) @ F` has `rows` as its first.

    `added` goes on their diagonal, and what lies below it is not read.
    """
    upper = np.triu(rows.astype(np.float64)) + np.eye(*rows.shape) * added[:, None]
    block = upper[:, : len(rows)]
    block += np.triu(block, 1).T
    root = np.linalg.cholesky(block)
    return np.linalg.solve(root * root.diagonal(), upper), root.diagonal() ** 2
