"""Fitted: Planes with a depth for each column. `effort.quantize` chooses the depths and codes."""

import numpy as np

from effort.formats import Matrix, fitted
from effort.formats.planes import SCALES
from effort.reference import planes
from effort.reference.halves import to_half

encode, row_bins = fitted.refuse_encoding, planes.row_bins


def at_depths(weights: np.ndarray, depths: np.ndarray) -> Matrix:
    """Planes' own codes for `[out, in]` weights, each column cut to its depth: no fit."""
    codes, scales, gains = planes.codes_of(to_half(weights))
    tensors = fitted.pack(codes.reshape(len(codes), -1), scales, np.asarray(depths), gains)
    return Matrix.whole(tensors)


def decode_rows(matrix: Matrix, rows: np.ndarray) -> np.ndarray:
    """Rows are numbered as in Planes, and one that its column does not have adds nothing."""
    columns, stored = matrix.columns, matrix.tensors["planes"]
    order = columns.inputs
    place = np.full(matrix.inputs, matrix.inputs)
    place[order] = np.arange(len(order))
    ranks, places = rows // matrix.inputs, place[rows % matrix.inputs]

    rotated = np.zeros((len(rows), 8 * stored.shape[1]))
    for r in range(matrix.ranks):
        rank = columns.rank(r)
        whole = (ranks == r) & (places < rank.rows)
        bits = _bits(fitted.whole_rows(stored, rank)[places[whole]])
        rotated[whole] = (bits[:, 1::2] + bits[:, ::2] / 2) / 4**r
        half = (ranks == r) & (places >= rank.rows) & (places < rank.rows + rank.halves)
        rotated[half] = _bits(fitted.half_rows(stored, rank)[places[half] - rank.rows]) / 4**r

    scales = np.zeros((len(rows), matrix.tensors["scales"].shape[1]))
    scales[places < len(order)] = SCALES[matrix.tensors["scales"][places[places < len(order)]]]
    buckets = rotated.reshape(*scales.shape, matrix.format.size)
    return planes.inverse_rotation(matrix, buckets * scales[..., None])


def _bits(rows: np.ndarray) -> np.ndarray:
    """Each bit as a half, positive if it is set."""
    return np.unpackbits(rows, axis=1, bitorder="little") - 0.5
