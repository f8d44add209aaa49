"""Planes back to dense weights, a band of outputs at a time."""

import numpy as np

from effort.formats import Matrix, Planes
from effort.formats.planes import OUTPUT_FACTORS, SCALES, SIGNS

_SIZE = Planes.size
# A byte's four fields, each in a byte of its own: then one shift moves four codes.
_SPREAD = (np.arange(256)[:, None] >> [0, 2, 4, 6] & 3).astype(np.uint8).view(np.uint32).ravel()
_INDICES = np.arange(_SIZE)
_HADAMARD = (-1.0) ** np.bitwise_count(_INDICES[:, None] & _INDICES)
_TURN_BACK = (_HADAMARD * SIGNS / 8).astype(np.float32)


def decode_band(matrix: Matrix, start: int, stop: int) -> np.ndarray:
    """fp32 `W[start:stop]`, as a view of its transpose."""
    tensors, stop = matrix.tensors, min(stop, matrix.outputs)
    first, last = start // _SIZE, -(-stop // _SIZE)
    rows = tensors["planes"][:, first * _SIZE // 4 : last * _SIZE // 4]
    codes = np.zeros((matrix.inputs, rows.shape[1]), np.uint32)
    for rank in np.split(rows, matrix.ranks):
        codes <<= 2
        codes |= _SPREAD.take(rank)
    levels = 4**matrix.ranks
    rotated = codes.view(np.uint8).astype(np.float32).reshape(-1, _SIZE)
    rotated -= (levels - 1) / 2
    rotated *= SCALES[tensors["scales"][:, first:last]].reshape(-1, 1) * (2 / levels)
    levelled = (rotated @ _TURN_BACK).reshape(matrix.inputs, -1)
    band = levelled[:, start - first * _SIZE : stop - first * _SIZE]
    band *= OUTPUT_FACTORS[tensors["gains"][start:stop]]
    return band.T
