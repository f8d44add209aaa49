"""The specification in NumPy: encode, decode and multiply. It is written to be read."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from effort.formats import FP16, Q8, ByFormat, Fitted, Format, Matrix, Planes, selection
from effort.io.arrays import Tensors
from effort.reference import fitted, fp16, ordered, planes, q8
from effort.reference.halves import to_half

__all__ = [
    "CODECS", "Codec", "bucket_mul", "decode", "encode", "rows_read", "select_rows", "to_half",
]  # fmt: skip

_ROWS_AT_ONCE = 1024  # bounds the memory of `bucket_mul`


class Codec(NamedTuple):
    """The three functions that define a format's arithmetic."""

    # From finite `[out, in]` halves and the format to the tensors of its `specs`.
    encode: Callable[[np.ndarray, Any], Tensors]
    # What each of some rows adds to its input's column: fp32 `[len(rows), out]`.
    decode_rows: Callable[[Matrix, np.ndarray], np.ndarray]
    # For one fp32 vector, the bin of each loaded row's score: see `formats.selection`.
    row_bins: Callable[[Matrix, np.ndarray], np.ndarray]


CODECS = ByFormat(
    "the reference",
    {
        FP16: Codec(fp16.encode, fp16.decode_rows, ordered.row_bins),
        Q8: Codec(q8.encode, q8.decode_rows, ordered.row_bins),
        Planes: Codec(planes.encode, planes.decode_rows, planes.row_bins),
        Fitted: Codec(fitted.encode, fitted.decode_rows, fitted.row_bins),
    },
)


def encode(weights: np.ndarray, fmt: Format) -> Tensors:
    """The bucket tensors of an `[out, in]` matrix in bf16, fp16 or fp32."""
    fmt.check_shape(*weights.shape)
    tensors = CODECS[fmt].encode(to_half(weights), fmt)
    return {name: tensors[name] for name in fmt.specs(*weights.shape)}


def decode_rows(matrix: Matrix, rows: np.ndarray) -> np.ndarray:
    return CODECS[matrix.format].decode_rows(matrix, rows)


def decode(matrix: Matrix | Tensors) -> np.ndarray:
    """The fp32 `[out, in]` matrix that bucket tensors stand for."""
    if not isinstance(matrix, Matrix):
        matrix = Matrix.whole(matrix)
    columns = np.zeros((matrix.inputs, matrix.outputs), np.float32)
    for rank in range(matrix.ranks):
        columns += decode_rows(matrix, rank * matrix.inputs + np.arange(matrix.inputs))
    return columns.T


def select_rows(matrix: Matrix, x: np.ndarray, effort: float) -> np.ndarray:
    """The rows to read for one input vector, rising: `r * in + i` is column `i`'s rank `r`.

    The cutoff is the highest bin that lets enough rows through. Bin 0 holds the scores of
    zero, which are read only when every loaded row is wanted.
    """
    wanted, sizes = selection.rows_wanted(effort, matrix.all_rows), _row_sizes(matrix)
    if wanted >= matrix.loaded_rows:
        return np.flatnonzero(sizes)
    bins = CODECS[matrix.format].row_bins(matrix, x.astype(np.float32))
    cutoff = max(np.sort(bins.repeat(sizes))[-wanted], 1)
    return np.flatnonzero((bins >= cutoff) & (sizes > 0))


def rows_read(matrix: Matrix, x: np.ndarray, effort: float) -> int:
    """The summed sizes of the selected rows, which every back end reports."""
    return int(_row_sizes(matrix)[select_rows(matrix, x, effort)].sum())


def _row_sizes(matrix: Matrix) -> np.ndarray:
    return matrix.format.row_sizes(matrix.tensors, matrix.ranks, matrix.inputs).ravel()


def bucket_mul(matrix: Matrix, x: np.ndarray, effort: float) -> np.ndarray:
    """`W @ x` for one vector, from the share `effort` of the bucket rows."""
    rows = select_rows(matrix, x, effort)
    y = np.zeros(matrix.outputs, np.float64)
    for start in range(0, len(rows), _ROWS_AT_ONCE):
        some = rows[start : start + _ROWS_AT_ONCE]
        y += x[some % matrix.inputs].astype(np.float64) @ decode_rows(matrix, some)
    return y.astype(np.float32)
