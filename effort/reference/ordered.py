"""The stages that FP16 and Q8 share, named as the original engine's kernels are."""

import numpy as np

from effort.formats import Matrix, probe_coordinates, selection
from effort.reference.halves import MAGNITUDE, round_units, units


def rank_buckets(halves: np.ndarray, size: int) -> np.ndarray:
    """Every stage in turn: from `[out, in]` halves to bucket rows."""
    return bucketize(pre_bucketize(*sort_abs(*prepare_vals_idxs(halves)), size))


def get_probes(halves: np.ndarray) -> np.ndarray:
    return halves[probe_coordinates(*halves.shape)]


def prepare_vals_idxs(halves: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Transpose to `[in, out]`, and put each value's output index beside it."""
    values = np.ascontiguousarray(halves.view(np.uint16).T)
    return values, np.tile(np.arange(len(halves), dtype=np.uint16), (len(values), 1))


def sort_abs(values: np.ndarray, indices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Sort each row by falling magnitude. Equal magnitudes keep their order."""
    order = np.argsort(MAGNITUDE - (values & MAGNITUDE), axis=1, kind="stable")
    return np.take_along_axis(values, order, 1), np.take_along_axis(indices, order, 1)


def pre_bucketize(values: np.ndarray, indices: np.ndarray, size: int) -> np.ndarray:
    """Deal each sorted row into its buckets, `[in, n, size]`, and write the position bits."""
    stamped = values - values % size + indices % size
    order = np.argsort(indices // size, axis=1, kind="stable")
    return np.take_along_axis(stamped, order, 1).reshape(len(values), -1, size)


def bucketize(dealt: np.ndarray) -> np.ndarray:
    """Transpose to bucket rows, `[size * in, n]`: all of rank 0, then all of rank 1, and on."""
    return np.ascontiguousarray(dealt.transpose(2, 0, 1)).reshape(-1, dealt.shape[1])


def make_stats(rows: np.ndarray, magnitude_mask: int) -> np.ndarray:
    """Each bucket row's mean magnitude."""
    return round_units(units(rows & magnitude_mask).sum(axis=1), rows.shape[1])


def spread(matrix: Matrix, values: np.ndarray, positions: np.ndarray) -> np.ndarray:
    """Put each value of some bucket rows at its position: fp32 `[rows, out]`."""
    wide = np.zeros((len(values), matrix.outputs), np.float32)
    firsts = np.arange(0, matrix.outputs, matrix.format.size)
    wide[np.arange(len(values))[:, None], firsts + positions] = values
    return wide


def row_bins(matrix: Matrix, x: np.ndarray) -> np.ndarray:
    """A row's score is its mean magnitude times its input."""
    means = matrix.tensors["bucket.stats"][:, 3].astype(np.float32)
    return selection.bins(means * np.tile(x, matrix.ranks))
