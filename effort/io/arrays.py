"""The types of stored arrays, bf16 among them."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

INFINITY = 0x7C00  # a half whose magnitude bits reach this is not finite

Tensors = dict[str, np.ndarray]
Shape = tuple[int, ...]
Allocate = Callable[[Shape, np.dtype], np.ndarray]


class Spec(NamedTuple):
    """A tensor's type and shape, known before its data exists."""

    dtype: np.dtype
    shape: Shape

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


F16, F32, U8, U16 = (np.dtype(code) for code in ("<f2", "<f4", "u1", "<u2"))
# NumPy has no bf16, and importing ml_dtypes takes longer than converting a small model. Two
# opaque bytes stand for it: arithmetic on them fails, where uint16 would quietly go wrong.
BF16 = np.dtype("V2")


def is_bf16(array: np.ndarray) -> bool:
    """True for `BF16`, and for ml_dtypes' bfloat16."""
    return array.dtype == BF16 or array.dtype.name == "bfloat16"


def cut_to_bf16(values: np.ndarray) -> np.ndarray:
    """For making up sample weights: it drops the low bits, and does not round."""
    return (values.astype(F32, copy=False).view(np.uint32) >> 16).astype(U16).view(BF16)


def to_float32(array: np.ndarray) -> np.ndarray:
    if is_bf16(array):
        return np.left_shift(array.view(U16), 16, dtype=np.uint32).view(F32)
    return array.astype(F32, copy=False)
