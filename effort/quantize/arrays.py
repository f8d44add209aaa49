"""Operations on a fit's large arrays, which are NumPy's on a CPU and MLX's on a GPU.

A result is of its argument's kind, unless it is a small statistic: those are always NumPy's.
"""

from __future__ import annotations

from typing import Any

import mlx.core as mx
import numpy as np

from effort.runtime.model.embeddings import as_mlx

Array = Any


def library(x: Array) -> Any:
    return mx if isinstance(x, mx.array) else np


def beside(x: Array, values: np.ndarray) -> Array:
    """NumPy's `values`, as an array of `x`'s kind."""
    return values if library(x) is np else mx.array(values)


def in_mlx(x: Array) -> mx.array:
    """The CPU's matmul writes into an array of MLX's, and the start of that is not copied."""
    if library(x) is mx:
        return x
    whole = x.base if isinstance(x.base, np.ndarray) else x
    owner = getattr(whole.base, "obj", None)
    is_start = x.strides == whole.strides and x.ctypes.data == whole.ctypes.data
    return (
        owner[tuple(map(slice, x.shape))]
        if isinstance(owner, mx.array) and is_start
        else mx.array(x)
    )


def floats(band: np.ndarray) -> mx.array:
    """Weights of any type as fp32, widened by MLX."""
    return as_mlx(band).astype(mx.float32)


def take(x: Array, places: np.ndarray, axis: int = 0) -> Array:
    return library(x).take(x, beside(x, places), axis=axis)


def joined(parts: list[Array], axis: int = 0) -> Array:
    return parts[0] if len(parts) == 1 else library(parts[0]).concatenate(parts, axis=axis)


def sums_of_squares(x: Array, axis: int, dtype: type | None = None) -> np.ndarray:
    if library(x) is np:
        return np.einsum(f"ti,ti->{'it'[axis]}", x, x, dtype=dtype)
    return np.asarray(x.square().sum(axis=axis), dtype)


def evaluated(x: Array) -> Array:
    """Wait for `x`, or a list. That frees what led to it, and keeps the GPU's queue short."""
    mx.eval(x)
    return x


def detached(x: Array) -> Array:
    """Like `evaluated`, but under `mx.grad`, where an array keeps all that led to it alive."""
    return x if library(x) is np else mx.from_dlpack(evaluated(x), copy=True)
