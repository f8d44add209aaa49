"""FP16: each ranked weight as a half, with its position in its lowest bits."""

import numpy as np

from effort.formats import FP16, Matrix
from effort.io.arrays import Tensors
from effort.reference.halves import MAGNITUDE
from effort.reference.ordered import get_probes, make_stats, rank_buckets, spread


def encode(halves: np.ndarray, fmt: FP16) -> Tensors:
    rows = rank_buckets(halves, fmt.size)
    stats = np.repeat(make_stats(rows, MAGNITUDE)[:, None], 4, axis=1)
    return {
        "buckets": rows.view(np.float16),
        "bucket.stats": stats.view(np.float16),
        "probes": get_probes(halves),
    }


def decode_rows(matrix: Matrix, rows: np.ndarray) -> np.ndarray:
    stored = matrix.tensors["buckets"][rows]
    return spread(matrix, stored, stored.view(np.uint16) % FP16.size)
