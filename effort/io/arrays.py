"""The types of stored arrays, bf16 among them."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from effort.errors import EffortError, NonFiniteError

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


def cast(values: np.ndarray, dtype: np.dtype, name: str) -> np.ndarray:
    """Round the tensor `name` to the nearest bf16, fp16 or fp32, and refuse what is not finite."""
    with np.errstate(over="ignore", invalid="ignore"):
        if values.dtype == dtype:
            result = values
        elif dtype == BF16:
            bits = cast(values, F32, name).view(np.uint32)
            result = ((bits + 0x7FFF + (bits >> 16 & 1)) >> 16).astype(U16).view(BF16)
        else:
            result = to_float32(values).astype(dtype, copy=False)
    if dtype == F16 and (result.view(U16) & 0x7FFF).max() >= INFINITY:  # isfinite is slower
        raise NonFiniteError(name)
    if dtype != F16 and not np.isfinite(to_float32(result)).all():
        raise EffortError(f"{name} holds a NaN or an infinity")
    return result
