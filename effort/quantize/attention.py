"""Attention in a kernel, and its gradient through BLAS. MLX's own is far slower on a CPU."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import mlx.core as mx
import numpy as np

from effort.backends.cpu.fitting import layers
from effort.backends.cpu.workspace import Workspace

_QUERIES = 128  # at once: fewer skip more of a causal mask's empty half


def attend(
    q: mx.array, k: mx.array, v: mx.array, *, scale: float, mask: Any = None, sinks: Any = None
) -> mx.array:
    """As `mx.fast.scaled_dot_product_attention`."""
    causal, length, seen = isinstance(mask, str), q.shape[2], k.shape[2]
    if mask is None or causal:
        mask = mx.array(np.tri(length, seen, seen - length, bool) | (not causal))
    if mask.dtype == mx.bool_:
        mask = mx.where(mask, 0.0, -1e30)
    bias = mx.broadcast_to(mask.astype(mx.float32), (*q.shape[:3], seen))
    sunk = np.full(q.shape[1], -3e38, np.float32) if sinks is None else np.array(sinks, np.float32)

    def spans() -> Iterator[tuple[int, slice, slice]]:
        for window in range(len(q)):
            for start in range(0, length, _QUERIES):
                keys = slice(start + _QUERIES + seen - length if causal else seen)
                yield window, slice(start, start + _QUERIES), keys

    @mx.custom_function
    def mix(*arrays: mx.array) -> mx.array:
        q, k, v, bias = map(np.asarray, arrays)
        return layers.attend(Workspace(), q, k, v, bias, scale, sunk, causal)

    @mix.vjp
    def _(arrays: tuple[mx.array, ...], cotangent: mx.array, _: mx.array) -> tuple[mx.array, ...]:
        q, k, v, bias, d_out = map(np.asarray, (*arrays, cotangent))
        q = q * np.float32(scale)
        d_q, d_k, d_v, d_bias = found = [np.zeros(a.shape, np.float32) for a in (q, k, v, bias)]
        for n, rows, keys in spans():
            weights, sums = _weights(q[n, :, rows], k[n, :, keys], bias[n, :, rows, keys], sunk)
            weights /= sums
            d_scores = _by_group(d_out[n, :, rows], v[n, :, keys].swapaxes(1, 2))
            d_scores = weights * (d_scores - (weights * d_scores).sum(axis=2, keepdims=True))
            d_bias[n, :, rows, keys] = d_scores
            d_q[n, :, rows] = _by_group(d_scores, k[n, :, keys]) * scale
            d_k[n, :, keys] += _over_group(d_scores, q[n, :, rows], k.shape[1])
            d_v[n, :, keys] += _over_group(weights, d_out[n, :, rows], v.shape[1])
        return tuple(map(mx.array, found))

    return mix(*(a.astype(mx.float32) for a in (q, k, v)), bias)  # type: ignore[return-value]


def _weights(
    q: np.ndarray, k: np.ndarray, bias: np.ndarray, sinks: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The softmax's numerators `[heads, queries, keys]`, and its denominators."""
    scores = _by_group(q, k.swapaxes(1, 2))
    scores += bias
    peaks = np.maximum(scores.max(axis=2, keepdims=True), sinks[:, None, None])
    scores -= peaks
    np.maximum(scores, -60, out=scores)  # denormal weights would slow the next matmul
    np.exp(scores, out=scores)
    return scores, scores.sum(axis=2, keepdims=True) + np.exp(sinks[:, None, None] - peaks)


def _by_group(each: np.ndarray, shared: np.ndarray) -> np.ndarray:
    """Each head's matrix times its group's."""
    return (each.reshape(len(shared), -1, each.shape[2]) @ shared).reshape(*each.shape[:2], -1)


def _over_group(left: np.ndarray, right: np.ndarray, groups: int) -> np.ndarray:
    """`left.T @ right`, summed over the heads of each group."""
    left, right = (a.reshape(groups, -1, a.shape[2]) for a in (left, right))
    return left.swapaxes(1, 2) @ right
