"""Planes: level the outputs, rotate each bucket, and store its codes two bits at a time."""

import numpy as np

from effort.formats import Matrix, Planes, planes, selection
from effort.formats.planes import RECIPROCALS, SCALES, SIGNS
from effort.io.arrays import Tensors
from effort.reference.halves import MAGNITUDE, units

_FIELD_SHIFTS = np.array([0, 2, 4, 6], np.uint8)  # where four neighbours lie in a byte


def encode(halves: np.ndarray, fmt: Planes) -> Tensors:
    codes, scales, gains = codes_of(halves)
    rows = split(codes, fmt.ranks)
    return {"planes": rows, "scales": scales, "gains": gains, "norms": planes.norms_of(scales)}


def codes_of(halves: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The codes `[in, n, 64]`, the scale bytes and the gains."""
    gains = planes.gain_bytes(row_sums(halves), halves.shape[1])
    rotated = hadamard(level(halves, gains) * SIGNS)
    scales = np.searchsorted(SCALES, np.abs(rotated).max(axis=2)).astype(np.uint8)
    codes = np.floor(rotated * RECIPROCALS[scales][..., None]) + 128
    return codes.clip(0, 255).astype(np.uint8), scales, gains


def row_sums(halves: np.ndarray) -> np.ndarray:
    """The magnitudes of each output's weights, summed exactly in units of 2^-24."""
    return units(halves.view(np.uint16) & MAGNITUDE).sum(axis=1)


def level(halves: np.ndarray, gains: np.ndarray) -> np.ndarray:
    """Every output at much the same size, as buckets `[in, n, 64]`. The products are exact."""
    levelled = halves.astype(np.float32) * (SCALES[gains] / planes.HEADROOM)[:, None]
    padded = np.pad(levelled, ((0, -len(halves) % Planes.size), (0, 0)))
    return padded.T.reshape(halves.shape[1], -1, Planes.size)


def hadamard(buckets: np.ndarray) -> np.ndarray:
    """`H @ bucket / 8` along the last axis. This order of additions is part of the format."""
    values = buckets
    for stride in (1, 2, 4, 8, 16, 32):
        pairs = values.reshape(-1, 2, stride)
        values = np.stack([pairs[:, 0] + pairs[:, 1], pairs[:, 0] - pairs[:, 1]], axis=1)
    return values.reshape(buckets.shape) / 8


def split(codes: np.ndarray, ranks: int) -> np.ndarray:
    """Codes `[in, n, 64]` as rows: every column's top two bits, then its next two, and on."""
    fours = codes.reshape(len(codes), -1, 4)
    fields = np.concatenate([fours >> (6 - 2 * rank) & 3 for rank in range(ranks)])
    return np.bitwise_or.reduce(fields << _FIELD_SHIFTS, axis=2)


def decode_rows(matrix: Matrix, rows: np.ndarray) -> np.ndarray:
    ranks, columns = np.divmod(rows, matrix.inputs)
    fields = matrix.tensors["planes"][rows][..., None] >> _FIELD_SHIFTS & 3
    steps = SCALES[matrix.tensors["scales"][columns]] / (2 * 4.0**ranks)[:, None]
    rotated = (fields.reshape(*steps.shape, Planes.size) - 1.5) * steps[..., None]
    return inverse_rotation(matrix, rotated)


def inverse_rotation(matrix: Matrix, rotated: np.ndarray) -> np.ndarray:
    """The inverse rotation and levelling: from buckets `[rows, n, 64]` to `[rows, out]`."""
    levelled = (hadamard(rotated) * SIGNS).reshape(len(rotated), -1)[:, : matrix.outputs]
    return (levelled * planes.OUTPUT_FACTORS[matrix.tensors["gains"]]).astype(np.float32)


def row_bins(matrix: Matrix, x: np.ndarray) -> np.ndarray:
    """A column's score is its norm times its input, and each rank lies a fixed way above it."""
    norms = np.zeros(matrix.inputs, np.float32)
    norms[matrix.columns.inputs] = matrix.rotated.norms(matrix.tensors)
    bins = selection.bins(norms * x)
    offsets = np.array(planes.RANK_OFFSETS[: matrix.ranks])[:, None]
    return np.where(bins > 0, bins + offsets, 0).ravel()
