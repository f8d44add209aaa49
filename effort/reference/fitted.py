"""Fitted: Planes with a depth for each column. `effort.quantize` chooses the depths and codes."""

import numpy as np

from effort.errors import EffortError
from effort.formats import Fitted, Matrix, fitted, selection
from effort.formats.planes import RANK_OFFSETS, SCALES, norms_of
from effort.io.arrays import Tensors
from effort.reference import planes
from effort.reference.halves import to_half


def at_depths(weights: np.ndarray, depths: np.ndarray) -> Matrix:
    """Planes' own codes for `[out, in]` weights, each column cut to its depth: no fit."""
    codes, scales, gains = planes.codes_of(to_half(weights))
    tensors = fitted.pack(codes.reshape(len(codes), -1), scales, np.asarray(depths), gains)
    return Matrix.whole(tensors)


def encode(halves: np.ndarray, fmt: Fitted) -> Tensors:
    raise EffortError("Fitted matrices come from a model's inputs: convert with --bits or --memory")


def decode_rows(matrix: Matrix, rows: np.ndarray) -> np.ndarray:
    """Rows are numbered as in Planes, and one that its column does not have adds nothing."""
    fmt, stored, depths = matrix.format, matrix.tensors["planes"], matrix.tensors["depths"]
    assert isinstance(fmt, Fitted)
    order = fitted.stored_order(depths)
    place = np.full(matrix.inputs, matrix.inputs)
    place[order] = np.arange(len(order))
    ranks, places = rows // matrix.inputs, place[rows % matrix.inputs]

    rotated = np.zeros((len(rows), 8 * stored.shape[1]))
    for r in range(matrix.ranks):
        rank = fmt.rank(r)
        whole = (ranks == r) & (places < rank.rows)
        bits = _bits(fitted.whole_rows(stored, rank)[places[whole]])
        rotated[whole] = (bits[:, 1::2] + bits[:, ::2] / 2) / 4**r
        half = (ranks == r) & (places >= rank.rows) & (places < rank.rows + rank.halves)
        rotated[half] = _bits(fitted.half_rows(stored, rank)[places[half] - rank.rows]) / 4**r

    scales = np.zeros((len(rows), matrix.tensors["scales"].shape[1]))
    scales[places < len(order)] = SCALES[matrix.tensors["scales"][places[places < len(order)]]]
    return planes.turn_back(matrix, rotated.reshape(*scales.shape, fmt.size) * scales[..., None])


def _bits(rows: np.ndarray) -> np.ndarray:
    """Each bit as a half, positive if it is set."""
    return np.unpackbits(rows, axis=1, bitorder="little") - 0.5


def row_bins(matrix: Matrix, x: np.ndarray) -> np.ndarray:
    norms = np.zeros(matrix.inputs, np.float32)
    norms[fitted.stored_order(matrix.tensors["depths"])] = norms_of(matrix.tensors["scales"])
    bins = selection.bins(norms * x)
    return np.where(bins > 0, bins + np.array(RANK_OFFSETS[: matrix.ranks])[:, None], 0).ravel()
