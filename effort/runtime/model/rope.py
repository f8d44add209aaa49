"""Rope with all of transformers' options, and the attention whose queries grow with position."""

from __future__ import annotations

from typing import Any

import mlx.core as mx
import mlx.nn as nn
import numpy as np
from mlx_lm.models import llama
from mlx_lm.models.base import scaled_dot_product_attention

from effort.families.rope import Rotation, query_growth


class Rope(nn.Module):
    """Stands in for any of mlx-lm's. `traditional` pairs neighbours, and not the two halves."""

    def __init__(self, rotation: Rotation, traditional: bool = False) -> None:
        super().__init__()
        self.rotation, self.traditional, self.dims = rotation, traditional, rotation.size
        self._magnitude, self._steady_length = rotation.magnitude, rotation.steady_length
        self._periods = self._periods_at(1)
        mx.eval(self._periods)  # the model may run in another thread

    def _periods_at(self, length: int) -> mx.array:
        with np.errstate(divide="ignore", over="ignore"):  # a pair that stands still
            return mx.array((1 / self.rotation.speeds(length)).astype(np.float32))

    def __call__(self, x: mx.array, offset: int | mx.array = 0) -> mx.array:
        if self._magnitude != 1:
            x = x * mx.where(mx.arange(x.shape[-1]) < self.dims, self._magnitude, 1.0)
        if self._steady_length == np.inf:
            return self._turn(x, offset, self._periods)
        if isinstance(offset, mx.array) and offset.size > 1:  # a batch, each with its own length
            return mx.concatenate([self._by_length(x[n, None], at) for n, at in enumerate(offset)])
        return self._by_length(x, offset)

    def _by_length(self, x: mx.array, offset: int | mx.array) -> mx.array:
        length = np.asarray(offset).item() + x.shape[-2]
        steady = length <= self._steady_length
        return self._turn(x, offset, self._periods if steady else self._periods_at(length))

    def _turn(self, x: mx.array, offset: int | mx.array, periods: mx.array) -> mx.array:
        return mx.fast.rope(
            x, self.dims, traditional=self.traditional, base=None, scale=1.0, offset=offset,
            freqs=periods,
        )  # fmt: skip


class GrowingAttention(llama.Attention):
    """Ministral 3's, which sharpens attention past the length that it was trained at."""

    def __init__(self, args: llama.ModelArgs, rotation: Rotation) -> None:
        super().__init__(args)
        self.beta, self.period = query_growth(rotation)

    def query_scale(self, offset: int | mx.array, length: int) -> mx.array:
        """`[batch or 1, 1, length, 1]`."""
        positions = mx.maximum(mx.asarray(offset).reshape(-1, 1) + mx.arange(length), 0)
        return (1 + self.beta * mx.log1p(mx.floor(positions / self.period)))[:, None, :, None]

    def __call__(self, x: mx.array, mask: Any = None, cache: Any = None) -> mx.array:
        shape, offset = (*x.shape[:2], -1, self.head_dim), 0 if cache is None else cache.offset
        q, k, v = (self[f"{name}_proj"](x).reshape(shape).swapaxes(1, 2) for name in "qkv")
        q, k = self.rope(q * self.query_scale(offset, x.shape[1]), offset), self.rope(k, offset)
        if cache is not None:
            k, v = cache.update_and_fetch(k, v)
        mixed = scaled_dot_product_attention(q, k, v, cache=cache, scale=self.scale, mask=mask)
        return self.o_proj(mixed.swapaxes(1, 2).reshape(*x.shape[:2], -1))
