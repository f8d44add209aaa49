"""Dequantizing bucket tensors, fast enough for whole models."""

import numpy as np

from effort.backends.cpu.table import KERNELS
from effort.formats import Matrix


def decode(matrix: Matrix) -> np.ndarray:
    """fp32 `[out, in]`, as a view of its transpose."""
    return KERNELS[matrix.format].decode(matrix).T
